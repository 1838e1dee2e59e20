"""Flower's side of network.py, run in Flower's own environment: `start_server` or one client.

Training is in NumPy, and repeats fedmend's `fedavg` with the settings in plan.npz.
"""

import os
import sys
import time
from pathlib import Path

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays

ROLE, ADDRESS, DIRECTORY = sys.argv[1], sys.argv[2], Path(sys.argv[3])
SITE_COUNT, CLASS_COUNT = int(os.environ["SITE_COUNT"]), 10
PLAN = dict(np.load(DIRECTORY / "plan.npz"))
STEP_COUNT, BATCH_SIZE = PLAN["pace"].tolist()


def split_layers(weights):
    """Return views of the hidden layer's matrix and bias, and of the output layer's."""
    width = int(PLAN["hidden_width"])
    parts = np.split(weights, np.cumsum([784 * width, width, width * CLASS_COUNT]))
    return parts[0].reshape(width, -1), parts[1], parts[2].reshape(CLASS_COUNT, -1), parts[3]


def compute_activations(weights, inputs):
    """Return the hidden activations and the logits of the (rows, 784) `inputs`."""
    matrix, bias, output_matrix, output_bias = split_layers(weights)
    hidden = np.maximum(inputs @ matrix.T + bias, 0)
    return hidden, hidden @ output_matrix.T + output_bias


def compute_gradient(weights, inputs, labels):
    """Return the gradient of the mean cross-entropy."""
    hidden, logits = compute_activations(weights, inputs)
    errors = np.exp(logits - logits.max(1, keepdims=True))
    errors /= errors.sum(1, keepdims=True)
    errors[np.arange(len(labels)), labels] -= 1
    errors /= len(labels)
    hidden_errors = errors @ split_layers(weights)[2] * (hidden > 0)
    gradient = np.empty_like(weights)
    matrix, bias, output_matrix, output_bias = split_layers(gradient)
    np.matmul(hidden_errors.T, inputs, out=matrix)
    np.matmul(errors.T, hidden, out=output_matrix)
    bias[:], output_bias[:] = hidden_errors.sum(0), errors.sum(0)
    return gradient


class Client(flwr.client.NumPyClient):
    """Takes one round's SGD steps, with clipped gradients, on the rows in `path`."""

    def __init__(self, path):
        self.inputs, self.labels = np.load(path).values()

    def fit(self, parameters, config):
        weights, round_index = parameters[0], config["round"]
        learning_rate = float(PLAN["learning_rates"][round_index])
        for step in range(round_index * STEP_COUNT, (round_index + 1) * STEP_COUNT):
            rows = (step * BATCH_SIZE + np.arange(BATCH_SIZE)) % len(self.labels)
            gradient = compute_gradient(weights, self.inputs[rows], self.labels[rows])
            gradient *= learning_rate * min(
                float(PLAN["max_gradient_norm"] / np.linalg.norm(gradient)), 1
            )
            weights -= gradient
        return [weights], len(self.labels), {}


class MomentumStrategy(flwr.server.strategy.FedAvg):
    """`FedAvgM` with the plan's momentum for each round, and its weight decay."""

    def __init__(self):
        self.weights, self.velocity, self.round_times = PLAN["weights"], 0, []
        super().__init__(
            initial_parameters=ndarrays_to_parameters([self.weights]),
            on_fit_config_fn=lambda server_round: {"round": server_round - 1},
            fraction_evaluate=0.0,
            min_available_clients=SITE_COUNT,
            min_fit_clients=SITE_COUNT,
            accept_failures=False,
        )

    def configure_fit(self, server_round, parameters, client_manager):
        instructions = super().configure_fit(server_round, parameters, client_manager)
        self.round_times.append(time.monotonic())  # After the wait for all clients.
        return instructions

    def aggregate_fit(self, server_round, results, failures):
        mean, metrics = super().aggregate_fit(server_round, results, failures)
        delta, index = parameters_to_ndarrays(mean)[0] - self.weights, server_round - 1
        decay = float(PLAN["decay"][0] * PLAN["learning_rates"][index]) * STEP_COUNT
        delta[:-CLASS_COUNT] -= decay * self.weights[:-CLASS_COUNT]
        self.velocity = delta + float(PLAN["momenta"][index]) * self.velocity
        self.weights, self.end_time = self.weights + self.velocity, time.monotonic()
        return ndarrays_to_parameters([self.weights]), metrics


if ROLE == "server":
    strategy, config = MomentumStrategy(), flwr.server.ServerConfig(int(PLAN["round_count"]))
    flwr.server.start_server(server_address=ADDRESS, config=config, strategy=strategy)
    test_inputs, test_labels = np.load(DIRECTORY / "test.npz").values()
    predictions = compute_activations(strategy.weights, test_inputs)[1].argmax(1)
    np.savez(
        DIRECTORY / "result.npz",
        round_times=[*strategy.round_times, strategy.end_time],
        accuracy=(predictions == test_labels).mean(),
    )
else:
    client = Client(DIRECTORY / f"{os.environ['SITE_INDEX']}.npz").to_client()
    flwr.client.start_client(server_address=ADDRESS, client=client, insecure=True)
