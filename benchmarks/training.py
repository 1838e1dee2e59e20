"""Time simulated training and probing against a plain PyTorch loop over sites, and against pfl.

All implementations use the same rows, network, sites per round, step count and batch size. fedmend
is timed through the engine, including validation, bounds and feature scaling, on one thread as in
the simulator. The loop is timed on one thread and on all threads, and its better time counts.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from peers import get_peer_python
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

from fedmend.allocator import configure_allocator
from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.site import probes
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec
from fedmend_workbench.simulation.jobs import limit_to_one_thread
from tests.support.modules import build_reference_module

CLASS_COUNT, ROUND_COUNT = 10, 20
DEFAULT_THREAD_COUNT = torch.get_num_threads()
REPEAT_COUNT = 6


class Workload:
    """A synthetic study, advanced to its first task of `phase`, "train" or "probe"."""

    def __init__(self, site_count, rows_per_site, feature_count, learner, phase):
        rng, row_count = np.random.default_rng(0), site_count * rows_per_site
        features = rng.standard_normal((row_count, feature_count), np.float32)
        labels = features[:, :CLASS_COUNT].argmax(1)
        sites = tuple(f"site-{index:05}" for index in range(site_count))
        self.site_data = SiteData(
            sites=sites,
            total_row_counts=np.full(site_count, rows_per_site),
            features=features,
            labels=labels,
            reviewed=np.zeros(row_count, bool),
            held_out=np.zeros(row_count, bool),
            capacity=np.full(site_count, UNLIMITED),
        )
        self.inputs = torch.from_numpy(features).view(site_count, rows_per_site, feature_count)
        self.labels = torch.from_numpy(labels).view(site_count, rows_per_site)
        spec = StudySpec(
            classes=[str(index) for index in range(CLASS_COUNT)],
            selector="gpaec" if phase == "probe" else "random",
            learner=learner,
            options={"rounds": ROUND_COUNT},
            data={"kind": "arrays", "shape": [feature_count]},
            budget={"stages": 1, "reviews_per_stage": 1},
            privacy={"epsilon": float("inf")},
        )
        self.components = StudyComponents.from_spec(spec)
        self.engine = Engine(self.components, 0)
        self.module = build_reference_module(self.components.network)
        self.state = self.run_phase(self.engine.initialize_state())
        self.plan = self.engine.plan_step(self.state, sites)

    def run_phase(self, state):
        """Run the engine from `state` until its phase ends, and return the resulting state."""
        phase = state.phase
        while state.phase is phase:
            plan = self.engine.plan_step(state, self.site_data.sites)
            replies = list(execute_task(self.components, self.site_data, plan.task, plan.sites))
            for block in replies:
                plan.validate_replies(block)
            state = self.engine.apply_replies(state, replies, Ledger(1)).state
        return state

    def run_fedmend(self):
        self.run_phase(self.state)

    def train_with_loop(self):
        step_count, batch_size = map(int, self.plan.task.arrays["pace"])
        module, rng, participant_count = self.module, np.random.default_rng(0), len(self.plan.sites)
        global_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(ROUND_COUNT):
            totals = {name: torch.zeros_like(tensor) for name, tensor in global_state.items()}
            for site_index in rng.permutation(len(self.inputs))[:participant_count]:
                module.load_state_dict(global_state)
                batches = torch.randperm(self.inputs.shape[1]).split(batch_size)[:step_count]
                for row_indices in batches:
                    optimizer.zero_grad()
                    logits = module(self.inputs[site_index, row_indices])
                    labels = self.labels[site_index, row_indices]
                    nn.functional.cross_entropy(logits, labels).backward()
                    nn.utils.clip_grad_norm_(module.parameters(), 3)
                    optimizer.step()
                for name, tensor in module.state_dict().items():
                    totals[name] += tensor
            global_state = {name: total / participant_count for name, total in totals.items()}

    def probe_with_loop(self):
        for indices in torch.from_numpy(self.plan.task.arrays["indices"]):
            for inputs, labels in zip(self.inputs, self.labels, strict=True):
                loss = nn.functional.cross_entropy(self.module(inputs), labels)
                gradients = torch.autograd.grad(loss, list(self.module.parameters()))
                torch.cat([gradient.flatten() for gradient in gradients])[indices]

    def measure_pfl_seconds(self):
        step_count, batch_size = map(int, self.plan.task.arrays["pace"])
        hidden_width, participant_count = self.components.spec.model.hidden[0], len(self.plan.sites)
        arguments = [*self.inputs.shape, hidden_width, CLASS_COUNT]
        arguments += [ROUND_COUNT, participant_count, step_count, batch_size]
        # pfl requires Python 3.12. dp-accounting requires dm-tree, which only its tests use.
        requirements = ["absl-py", "attrs", "multiprocess", "packaging", "prv-accountant"]
        requirements.append(f"torch=={torch.__version__.split('+')[0]}")
        python = get_peer_python(
            "pfl", *requirements, forced=["pfl==0.6.0", "dp-accounting==0.5.1"]
        )
        command = [python, Path(__file__).with_name("training_pfl.py"), *map(str, arguments)]
        return float(subprocess.check_output(command, text=True).splitlines()[-1])


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_times(run_fedmend, run_baseline, baseline_thread_counts):
    """Return the best time of each function. They alternate, so background load affects both."""
    timings = []
    for _, thread_count in product(range(REPEAT_COUNT), baseline_thread_counts):
        torch.set_num_threads(thread_count)
        baseline_seconds = measure_seconds(run_baseline)
        limit_to_one_thread()
        timings.append((measure_seconds(run_fedmend), baseline_seconds))
    return np.min(timings, axis=0)


def compare_with_loop(site_count, rows_per_site, feature_count, operation):
    """Time `operation`, which is "probe" or the name of a learner."""
    learner, phase = ("fedavg", "probe") if operation == "probe" else (operation, "train")
    workload = Workload(site_count, rows_per_site, feature_count, learner, phase)
    run_loop = workload.probe_with_loop if phase == "probe" else workload.train_with_loop
    thread_counts = [DEFAULT_THREAD_COUNT, 1]
    seconds, loop_seconds = measure_best_times(workload.run_fedmend, run_loop, thread_counts)
    figures = {
        "seconds": seconds,
        "loop_seconds": loop_seconds,
        "speedup_over_loop": loop_seconds / seconds,
    }
    if operation == "fedavg":
        figures["speedup_over_pfl"] = workload.measure_pfl_seconds() / seconds
    return figures


def compare_probes_with_forward_passes():
    """Time one site on one thread. The ratio excludes generating and hashing the probe weights."""
    workload = Workload(1, 5_000, 2_048, "fedavg", "probe")
    components, plan = workload.components, workload.plan
    generation_seconds = min(
        measure_seconds(lambda: probes.generate_probes(components.network, 0)) for _ in range(5)
    )
    seconds, forward_seconds = measure_best_times(
        lambda: next(execute_task(components, workload.site_data, plan.task, plan.sites)),
        torch.no_grad()(lambda: [workload.module(workload.inputs[0]) for _ in range(10)]),
        [1],
    )
    ratio = (seconds - generation_seconds) / forward_seconds
    return {"seconds": seconds, "forward_seconds": forward_seconds, "ratio": ratio}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    limit_to_one_thread()
    configure_allocator()
    results = {}
    shapes = [(1_000, 50, 128), (100, 500, 128), (250, 64, 16)]
    for shape, operation in product(shapes, ("fedsgd", "fedavg", "probe")):
        site_count, rows_per_site, feature_count = shape
        name = f"{operation}, {site_count} sites of {rows_per_site} x {feature_count}"
        results[name] = compare_with_loop(*shape, operation)
    results["ten probes over ten forward passes"] = compare_probes_with_forward_passes()
    if as_json:
        print(json.dumps(results, indent=2))
        return
    for name, figures in results.items():
        print(f"{name}: " + ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
