"""Run the FedAvg workload of training.py on pfl-research, without evaluation; print the seconds."""

import asyncio
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch import nn

asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects an implicit event loop.

site_count, rows_per_site, feature_count, hidden_width, class_count = map(int, sys.argv[1:6])
round_count, participant_count, step_count, batch_size = map(int, sys.argv[6:])
shape = site_count, rows_per_site, feature_count
inputs = torch.from_numpy(np.random.default_rng(0).standard_normal(shape, "f4"))
labels = inputs[..., :class_count].argmax(2)


class Classifier(nn.Sequential):
    """A module with the `loss` and `metrics` methods that pfl requires."""

    def loss(self, batch, targets):
        return nn.functional.cross_entropy(self(batch), targets)

    def metrics(self, batch, targets):
        return {}


class TrainingOnly(FederatedAveraging):
    """Disables the evaluation that pfl runs in the first round, and fedmend does not."""

    def get_next_central_contexts(self, *arguments, **keywords):
        contexts, model, metrics = super().get_next_central_contexts(*arguments, **keywords)
        for context in contexts or ():
            object.__setattr__(context, "do_evaluation", False)
        return contexts, model, metrics


def measure_seconds():
    module = Classifier(
        nn.Linear(feature_count, hidden_width), nn.ReLU(), nn.Linear(hidden_width, class_count)
    )
    dataset = FederatedDataset(
        lambda site_index: Dataset((inputs[site_index], labels[site_index])),
        get_user_sampler("minimize_reuse", list(range(site_count))),
    )
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1))
    start_time = time.perf_counter()
    TrainingOnly().run(
        NNAlgorithmParams(
            central_num_iterations=round_count,
            evaluation_frequency=round_count + 1,
            train_cohort_size=participant_count,
            val_cohort_size=0,
        ),
        SimulatedBackend(dataset, dataset),
        model,
        NNTrainHyperParams(
            local_num_epochs=None,
            local_num_steps=step_count,
            local_learning_rate=0.1,
            local_batch_size=batch_size,
            local_max_grad_norm=3,
        ),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )
    return time.perf_counter() - start_time


print(min(measure_seconds() for _ in range(3)))
