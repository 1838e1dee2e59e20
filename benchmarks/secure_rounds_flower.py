"""Flower's side of secure_rounds.py, run in its own environment: SecAgg+ on echoed weights.

Flower's workflow and client mod run unchanged, but over pipes to lasting processes. On SuperLink,
each of a round's four exchanges waits for polls and starts a new Python process at every site,
which would measure the runtime and not the protocol.
"""

import multiprocessing
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity

RUN_ID, SERVER_NODE_ID, FIRST_NODE_ID = 1, 1, 100
SITE_COUNT = int(os.environ["SITE_COUNT"])


class EchoClient(NumPyClient):
    """Replies with the weights. The first site appends the time to the file of `RoundLog`."""

    def fit(self, parameters, config):
        if os.environ["SITE_INDEX"] == "0":
            with Path(os.environ["ROUND_LOG"]).open("a") as file:
                print(time.monotonic(), file=file)
        return parameters, 1, {}


def send_message(connection, message):
    connection.send_bytes(message_to_proto(message).SerializeToString())


def receive_message(connection):
    return message_from_proto(Message.FromString(connection.recv_bytes()))


def create_context(node_id):
    """Make this process the node `node_id`, and return its empty context."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, node_id, node_id
    return Context(RUN_ID, node_id, {}, RecordDict(), {})


def run_site(node_id, connection):
    """Answer each message on `connection`."""
    os.environ["SITE_INDEX"] = str(node_id - FIRST_NODE_ID)
    app = ClientApp(client_fn=lambda context: EchoClient().to_client(), mods=[secaggplus_mod])
    context = create_context(node_id)
    while True:
        message = receive_message(connection)
        send_message(connection, app(message, context))


class PipeGrid:
    """The part of Flower's `Grid` that its workflows use, with a process for each site."""

    run = SimpleNamespace(run_id=RUN_ID)

    def __init__(self):
        self._connections, context = {}, multiprocessing.get_context("fork")
        for node_id in range(FIRST_NODE_ID, FIRST_NODE_ID + SITE_COUNT):
            self._connections[node_id], site_connection = context.Pipe()
            context.Process(target=run_site, args=(node_id, site_connection), daemon=True).start()
            site_connection.close()

    def get_node_ids(self):
        return list(self._connections)

    def send_and_receive(self, messages, *, timeout=None):
        connections = []
        for message in messages:
            connections.append(self._connections[message.metadata.dst_node_id])
            send_message(connections[-1], message)
        return [receive_message(connection) for connection in connections]


def run_secure_fedavg(grid, context):
    """Run rounds in which every node shares its secrets with all others, as fedmend's sites do."""
    weights = [np.random.default_rng(0).random(int(os.environ["WEIGHT_COUNT"]), np.float32)]
    strategy = FedAvg(
        initial_parameters=ndarrays_to_parameters(weights),
        fraction_evaluate=0.0,
        min_available_clients=SITE_COUNT,
        min_fit_clients=SITE_COUNT,
    )
    config = ServerConfig(int(os.environ["ROUND_COUNT"]))
    fit_workflow = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.8, max_weight=1)
    DefaultWorkflow(fit_workflow=fit_workflow)(grid, LegacyContext(context, config, strategy))


if __name__ == "__main__":
    run_secure_fedavg(PipeGrid(), create_context(SERVER_NODE_ID))
