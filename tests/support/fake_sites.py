"""Scripted sites: the site protocol over a real socket, without an agent's checks or storage."""

import queue
import threading
from collections import deque
from dataclasses import replace

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass

from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase, Task
from fedmend.v1 import site_pb2 as pb
from fedmend.v1.site_pb2_grpc import SiteServiceStub
from fedmend.wire.arrays import ArrayAssembler, build_headers
from fedmend.wire.channels import CLIENT_OPTIONS, create_client_credentials
from fedmend.wire.credentials import build_auth_metadata, generate_secret, hash_secret
from fedmend.wire.frames import ATTEND_METHOD, decode_frame, encode_frames
from fedmend.wire.invitation import Invitation
from fedmend.wire.runs import PREVIOUS_RUN_ID_KEY, RUN_ID_KEY
from fedmend.wire.status import convert_rpc_error
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.polling import wait_until
from tests.support.studies import make_site_data

_COMPUTE_LOCK = threading.Lock()


def open_channel(address, authorities, key=None, certificate=None, options=()):
    """Return a TLS channel to `address` that trusts `authorities` (PEM) and ignores proxies."""
    credentials = create_client_credentials(authorities, key, certificate)
    no_proxy = ("grpc.enable_http_proxy", 0)
    return grpc.secure_channel(address, credentials, [*CLIENT_OPTIONS, no_proxy, *options])


def convert_labels(spec, labels):
    """Return (rows,) class indices as labels for `spec`. A multi-label row has one finding."""
    labels = labels % len(spec.classes)
    return (
        np.eye(len(spec.classes), dtype=np.int64)[labels] if spec.label_task.label_shape else labels
    )


class ReceivedTask:
    """A task `message` with its `arrays`. `step` is (phase, stage, round)."""

    def __init__(self, message, arrays):
        self.study, self.serial, self.seed = message.study, message.serial, message.seed
        self.step = Phase[pb.Task.Phase.Name(message.phase)], message.stage, message.round
        self.task = Task(*self.step, message.seed, arrays)


class FakeSite:
    """A site with `row_count` synthetic rows, the same at every FakeSite.

    While its stream is open, it joins every study if `auto_join` is true, and replies correctly
    to every task for which `should_hold(task)` is false.
    """

    def __init__(self, invitation, name, row_count=40):
        self.invitation, self.name = Invitation.decode(invitation), name
        self.credential = generate_secret()
        self.auto_join = True
        self.auto_report = True
        """Whether the site says at once, on each stream, that it has reported its grants."""
        self.budget_spent = None
        """The fraction of its privacy budget that each reply reports as spent."""
        self.should_hold = lambda task: False
        self.tasks, self.notices, self.memberships = [], {}, []
        self._held_tasks, self._rejections = deque(), deque()
        self.row_count, self.inputs_by_study = row_count, {}
        self._channel = self._reader_thread = None
        self.connect_to(self.invitation.addresses[0])

    def connect_to(self, address):
        """Replace the channel with one to `address`. This closes the stream."""
        self.close()
        self.address = address
        self._channel = open_channel(address, self.invitation.authorities)

    def close(self):
        self.close_stream()
        if self._channel:
            self._channel.close()

    def call_rpc(self, method_name, **fields):
        """Call a unary RPC with a request made of `fields`. Failures raise fedmend's errors."""
        method = pb.DESCRIPTOR.services_by_name["SiteService"].methods_by_name[method_name]
        request = GetMessageClass(method.input_type)(**fields)
        metadata = build_auth_metadata(self.credential)
        try:
            rpc = getattr(SiteServiceStub(self._channel), method_name)
            return rpc(request, metadata=metadata, timeout=TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise convert_rpc_error(error) from None

    def enroll(self):
        """Exchange the invitation's token for `credential`, and return the membership."""
        token = self.invitation.token
        return self.call_rpc("Enroll", token=token, credential_digest=hash_secret(self.credential))

    def open_stream(self, run_id="", previous_run_id=""):
        """Open the Attend stream on a new connection. `stream_error` is set when it fails."""
        run_ids = (RUN_ID_KEY, run_id), (PREVIOUS_RUN_ID_KEY, previous_run_id)
        self.connect_to(self.address)
        self.stream_error, self.notices, self._outbox = None, {}, queue.SimpleQueue()
        self._held_tasks.clear()
        self._stream = self._channel.stream_stream(ATTEND_METHOD)(
            iter(self._outbox.get, None), metadata=(*build_auth_metadata(self.credential), *run_ids)
        )
        self._reader_thread = threading.Thread(target=self._read_stream, daemon=True)
        self._reader_thread.start()
        return self

    def close_stream(self):
        if self._reader_thread:
            self._stream.cancel()
            self._outbox.put(None)
            self._reader_thread.join(TIMEOUT_SECONDS)
            self._reader_thread = None

    def send_message(self, arrays=None, **fields):
        """Send a SiteMessage made of `fields`, followed by `arrays`."""
        self.send_frames(*encode_frames(pb.SiteMessage(**fields), arrays))

    def send_frames(self, *frames):
        for frame in frames:
            self._outbox.put(frame)

    def compute_reply(self, received):
        """Return the arrays with which an agent would answer the ReceivedTask `received`."""
        with _COMPUTE_LOCK:
            components, site_data = self.inputs_by_study[received.study]
            noise = NoiseSource({self.name: hash_secret(self.name).encode()[:SECRET_BYTES]})
            (replies,) = execute_task(components, site_data, received.task, [self.name], noise)
        return {name: values[0, ...] for name, values in replies.arrays.items()}

    def send_reply(self, received, arrays=None, **overrides):
        """Reply with `arrays`, by default the correct ones. `overrides` replace Reply fields."""
        arrays = self.compute_reply(received) if arrays is None else arrays
        headers = build_headers(arrays)
        fields = {"study": received.study, "serial": received.serial, "arrays": headers}
        fields["budget_spent"] = self.budget_spent
        self.send_message(arrays, reply=pb.Reply(**fields | overrides))

    def hold_task(self, phase, stage=1, round_index=0):
        """Leave the task of this step unanswered when it arrives."""
        self.should_hold = lambda task: task.step == (phase, stage, round_index)

    def wait_for_held_task(self):
        """Return the next held task, and stop holding later ones."""
        task = wait_until(lambda: self._held_tasks and self._held_tasks.popleft(), TIMEOUT_SECONDS)
        self.should_hold = lambda task: False
        return task

    def wait_for_rejection(self):
        """Return the message of the next rejection from the coordinator."""
        wait_until(lambda: self._rejections, TIMEOUT_SECONDS)
        return self._rejections.popleft().message

    def wait_for_notice(self, study="study"):
        """Return the latest StudyNotice of `study` on the current stream."""
        return wait_until(lambda: self.notices.get(study), TIMEOUT_SECONDS)

    def wait_for_grant(self, stage=1, study="study"):
        """Return the site's grant for `stage`, as last announced."""

        def find_grant():
            return {grant.stage: grant for grant in self.wait_for_notice(study).grants}.get(stage)

        return wait_until(find_grant, TIMEOUT_SECONDS)

    def report_grant(self, grant, state="COMPLETED", study="study", **overrides):
        """Report `grant` as fully reviewed, with SiteGrant fields replaced by `overrides`."""
        terms = ("stage", "reviews", "random_slice", "label_quotas", "holdout_reviews")
        fields = {name: getattr(grant, name) for name in terms}
        fields |= {"receipt": grant.receipt, "reviewed": grant.reviews, "state": state}
        return self.call_rpc("ReportGrant", study=study, grant=pb.SiteGrant(**fields | overrides))

    def _read_stream(self):
        try:
            for frame in self._stream:
                message, chunk = decode_frame(frame, pb.CoordinatorMessage)
                if message.HasField("task"):
                    assembler = ArrayAssembler(message.task.arrays)
                    assembler.add_chunk(chunk)
                    while assembler.missing_bytes:
                        _, chunk = decode_frame(next(self._stream), pb.CoordinatorMessage)
                        assembler.add_chunk(chunk)
                    self._handle_task(ReceivedTask(message.task, assembler.get_arrays()))
                elif message.HasField("study"):
                    self._handle_notice(message.study)
                elif message.HasField("rejection"):
                    self._rejections.append(message.rejection)
                else:
                    self.memberships.append(message.membership)
        except grpc.RpcError as error:
            self.stream_error = convert_rpc_error(error)

    def _handle_notice(self, notice):
        if notice.name not in self.inputs_by_study:
            spec = StudySpec.from_toml(notice.definition, notice.name)
            hold_out_every = 0 if spec.data.test else 4
            site_data = make_site_data([self.row_count], spec.data.input_shape, hold_out_every)
            with _COMPUTE_LOCK:
                self.inputs_by_study[notice.name] = (
                    StudyComponents.from_spec(spec),
                    replace(
                        site_data, sites=(self.name,), labels=convert_labels(spec, site_data.labels)
                    ),
                )
        previous = self.notices.get(notice.name)
        previous = previous if previous and previous.uid == notice.uid else None
        self.notices[notice.name] = notice
        was_active = previous and previous.state == notice.ACTIVE
        if self.auto_report and not previous:
            self.send_message(grants_reported=pb.GrantsReported(study=notice.name))
        if self.auto_join and notice.state == notice.ACTIVE and not was_active:
            self.send_message(join=pb.Join(study=notice.name))

    def _handle_task(self, received):
        self.tasks.append(received)
        if self.should_hold(received):
            self._held_tasks.append(received)
        else:
            self.send_reply(received)
