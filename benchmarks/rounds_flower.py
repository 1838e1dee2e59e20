"""Flower's side of rounds.py, run in Flower's own environment. Its clients echo the weights.

As a script it is `start_server` or one of its clients. As a module it is an app for SuperLink.
"""

import os
import sys
import time
from pathlib import Path

import flwr
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

SITE_COUNT = int(os.environ["SITE_COUNT"])
ROUND_COUNT = int(os.environ["ROUND_COUNT"])
WEIGHT_COUNT = int(os.environ["WEIGHT_COUNT"])

server_app = ServerApp()
client_app = ClientApp()


def create_weights():
    """Return the initial model, as a list of one float32 array."""
    return [np.random.default_rng(0).random(WEIGHT_COUNT, np.float32)]


def record_round():
    """At the first site, append the current time to the file that `RoundLog` reads."""
    if os.environ["SITE_INDEX"] == "0":
        with Path(os.environ["ROUND_LOG"]).open("a") as file:
            print(time.monotonic(), file=file)


class EchoClient(flwr.client.NumPyClient):
    """The client for `start_server`."""

    def fit(self, parameters, config):
        record_round()
        return parameters, 1, {}


@client_app.train()
def echo_weights(message, context):
    """Reply with the arrays of `message`."""
    record_round()
    reply = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


@server_app.main()
def run_fedavg(grid, context):
    """Run `ROUND_COUNT` rounds in which every node of `grid` trains."""
    strategy = FedAvg(
        fraction_evaluate=0.0, min_train_nodes=SITE_COUNT, min_available_nodes=SITE_COUNT
    )
    strategy.start(grid, ArrayRecord(create_weights()), num_rounds=ROUND_COUNT)


if __name__ == "__main__":
    role, address = sys.argv[1:]
    if role == "server":
        strategy = flwr.server.strategy.FedAvg(
            initial_parameters=flwr.common.ndarrays_to_parameters(create_weights()),
            fraction_evaluate=0.0,
            min_available_clients=SITE_COUNT,
            min_fit_clients=SITE_COUNT,
        )
        config = flwr.server.ServerConfig(ROUND_COUNT)
        flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    else:
        client = EchoClient().to_client()
        flwr.client.start_client(server_address=address, client=client, insecure=True)
