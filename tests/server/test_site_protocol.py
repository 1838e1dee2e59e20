"""An agent written from the comments in the protos, which uses none of fedmend but its stubs."""

import base64
import hashlib
import json
import math
import queue
import secrets
import tomllib
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from fedmend.v1 import fields_pb2, site_pb2, site_pb2_grpc
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.studies import make_blobs


class MinimalAgent:
    """Serves one study of a linear model without noise, with the `uniform` selector."""

    def __init__(self, invitation, seed):
        payload = base64.urlsafe_b64decode(invitation.removeprefix("fedmend1-") + "==")
        (address, *_), authorities, token = json.loads(zlib.decompress(payload))
        credentials = grpc.ssl_channel_credentials(authorities.encode())
        self.channel = grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)])
        self.stub, credential = site_pb2_grpc.SiteServiceStub(self.channel), secrets.token_hex(32)
        digest = hashlib.sha256(credential.encode()).hexdigest()
        self.stub.Enroll(site_pb2.EnrollRequest(token=token, credential_digest=digest))
        metadata = [("authorization", f"Bearer {credential}")]
        self.options = {"metadata": metadata, "timeout": TIMEOUT_SECONDS}
        self.features, self.labels = make_blobs(60, seed=seed)

    def serve_study(self):
        outbox = queue.SimpleQueue()
        with self.channel:
            for message in self.stub.Attend(iter(outbox.get, None), **self.options):
                if message.HasField("task"):
                    outbox.put(self.answer_task(message.task, message.data))
                elif message.study.state == message.study.ACTIVE:
                    self.handle_notice(message.study, outbox)
                elif message.study.state == message.study.ENDED:
                    return outbox.put(None)
        return None

    def handle_notice(self, notice, outbox):
        self.study_options = tomllib.loads(notice.definition)["options"]
        if not notice.grants:
            outbox.put(site_pb2.SiteMessage(join={"study": notice.name}))
            outbox.put(site_pb2.SiteMessage(grants_reported={"study": notice.name}))
        for grant in notice.grants:
            grant.state, grant.reviewed = grant.COMPLETED, grant.reviews
            request = site_pb2.ReportGrantRequest(study=notice.name, grant=grant)
            self.stub.ReportGrant(request, **self.options)

    def answer_task(self, task, data):
        arrays, offset = {}, 0
        for header in task.arrays:
            arrays[header.name] = np.frombuffer(data, header.dtype, math.prod(header.shape), offset)
            offset += arrays[header.name].nbytes
        values = (
            self.train_model(task, arrays) if task.phase == task.TRAIN else self.describe_data()
        )
        request = fields_pb2.GetStepFieldsRequest(study=task.study, serial=task.serial)
        message = site_pb2.SiteMessage(reply={"study": task.study, "serial": task.serial})
        for field in self.stub.GetStepFields(request, **self.options).fields:
            message.reply.arrays.add(name=field.name, dtype=field.dtype, shape=field.shape)
            message.data += np.full(field.shape, values[field.name], field.dtype).tobytes()
        return message

    def describe_data(self):
        counts = dict.fromkeys(("rows", "feature_rows", "capacity"), len(self.labels))
        return counts | {
            "reviewed": 0,
            "class_counts": np.bincount(self.labels),
            "feature_mean": self.features.mean(0),
            "feature_spread": self.features.std(0),
        }

    def train_model(self, task, arrays):
        inputs = ((self.features - arrays["centre"]) / arrays["spread"]).clip(-10, 10)
        inputs = np.column_stack([inputs, np.ones(len(inputs))])  # The bias follows the matrix.
        weights = arrays["weights"].reshape(-1, 3)
        cosine = math.cos(math.pi * task.round / self.study_options["rounds"])
        rate = self.study_options["learning_rate"] * (1 + cosine) / 2
        for _ in range(arrays["pace"][0]):
            odds = np.exp(inputs @ weights)
            errors = odds / odds.sum(1, keepdims=True) - np.eye(3)[self.labels]
            weights = weights - rate * inputs.T @ errors / len(inputs)
        return {"weights": weights.ravel() - arrays["weights"]}


def test_agent_written_from_the_protos_completes_a_study(sqlite_harness):
    agents = [MinimalAgent(sqlite_harness.operator.invite(f"site-{seed}"), seed) for seed in (1, 2)]
    sqlite_harness.create_study(
        data={"kind": "arrays", "shape": [6], "test": "test.npz"},
        test=make_blobs(100, seed=3),
        options={"rounds": 10, "learning_rate": 0.5},
    )
    with ThreadPoolExecutor() as executor:
        list(executor.map(MinimalAgent.serve_study, agents))
    study = sqlite_harness.wait_for_study()
    assert study.budget.spent == 24
    assert study.results[-1].accuracy > 0.95


def test_declared_mechanism_gives_the_noise_that_agents_add(sqlite_harness):
    site, _ = sqlite_harness.connect_sites("ab")
    site.hold_task("train")
    sqlite_harness.create_study(privacy={"epsilon": 8})
    task = site.wait_for_held_task()

    declaration = site.call_rpc("GetStepFields", study="study", serial=task.serial)
    (field,) = declaration.fields
    noise_std = field.mechanism.sensitivity / (
        declaration.mu * math.sqrt(field.mechanism.budget_fraction)
    )
    components, _ = site.inputs_by_study["study"]
    assert {field.name: noise_std} == pytest.approx(components.scheme.get_noise_stds("train", 1))
