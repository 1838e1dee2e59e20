"""A study over slow, long links, beside Flower: 8 sites train an MLP on Fashion-MNIST.

Each site is a process behind its own emulated link. Both sides start from the same weights, and
use the same scaling, local steps and server optimizer: fedmend's defaults, tuned for neither.
fedmend has TLS and commits every round; Flower runs in plaintext and in memory.
"""

import argparse
import asyncio
import math
import sys
import time
from pathlib import Path

import network_transfer
import numpy as np
from consortium import TIMEOUT_SECONDS, exit_with_log, print_report, start_consortium, wait_until
from rounds import FlowerProcesses

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fedmend.engine.components import StudyComponents
from fedmend.learning.local import MAX_GRADIENT_NORM
from fedmend.models.scaling import ScaledInputs
from fedmend.seeds import derive_seed
from fedmend.study.spec import StudySpec
from fedmend.v1.operator_pb2 import Study
from fedmend_workbench.datasets.published import read_published_set
from tests.support.fault_proxy import FaultProxy

SITE_COUNT, SEED = 8, 0
BITS_PER_SECOND, ROUND_TRIP_SECONDS = 20e6, 0.1
HIDDEN_WIDTH, LARGE_HIDDEN_WIDTH = 512, 7_860
"""The second gives a model of 25 MB."""
LARGE_ROUND_COUNT = 5
"""Only these first rounds of the large model are timed, since Flower's take 20 s each."""
POLL_SECONDS = 0.05
FLOWER_SCRIPT = Path(__file__).with_name("network_flower.py")
PARTS = ("study", "defaults", "large", "transfer")


def load_data(row_count):
    """Return the (features, labels) of each site, and of the test set."""
    train, test = read_published_set("fashion-mnist", None)
    order = np.random.default_rng(SEED).permutation(len(train.labels))[:row_count]

    def select_rows(split, indices):
        return split.images.reshape(-1, 784)[indices].astype(np.float32), split.labels[indices]

    site_rows = [select_rows(train, indices) for indices in np.array_split(order, SITE_COUNT)]
    return site_rows, select_rows(test, slice(None))


def make_spec(hidden_width, **study_values):
    """Return a study that only trains, with the defaults of every key not in `study_values`."""
    values = {
        "classes": list("0123456789"),
        "data": {"kind": "arrays", "shape": [784], "test": "test.npz"},
        "model": {"hidden": [hidden_width]},
        "budget": {"stages": 0},
        "quorum": {"share": 1},
    }
    return StudySpec.from_dict(values | study_values, "benchmark")


def summarize_run(round_times, proxy):
    """Return the figures for `round_times`: the start of each round, and the end of the last."""
    return {
        "rounds": len(round_times) - 1,
        "training_seconds": round_times[-1] - round_times[0],
        # The first round is left out, as it sends the whole model.
        "seconds_per_round": (round_times[-1] - round_times[1]) / (len(round_times) - 2),
        "bytes": proxy.uploaded_bytes + proxy.downloaded_bytes,
    }


def measure_fedmend(spec, site_rows, test_rows, max_round_count=math.inf):
    """Run `spec`, or its first `max_round_count` rounds. Bytes cover all phases, with TLS."""
    with (
        start_consortium() as consortium,
        FaultProxy(consortium.address, BITS_PER_SECOND, ROUND_TRIP_SECONDS) as proxy,
    ):
        for index, (features, labels) in enumerate(site_rows):
            np.savez(consortium.directory / f"site-{index}.npz", x=features, y=labels)
        consortium.add_sites(SITE_COUNT, SITE_COUNT, proxy.address, echo_class=None)
        study = consortium.operator.create_study(spec.to_toml(), test=test_rows, seed=SEED)
        start_time, round_times, is_trained = time.monotonic(), [], False
        while study.state != Study.COMPLETED and len(round_times) <= max_round_count:
            time.sleep(POLL_SECONDS)
            study, now = consortium.operator.study(spec.name), time.monotonic()
            if study.phase == Study.TRAIN:
                round_times += [now] * (study.round + 1 - len(round_times))
            elif study.phase > Study.TRAIN and not is_trained:
                round_times, is_trained = [*round_times, now], True
            if study.problem or now > start_time + TIMEOUT_SECONDS:
                exit_with_log(study.problem or study.activity, consortium.directory)
        figures = summarize_run(round_times, proxy)
        if study.results:
            figures |= {"study_seconds": now - start_time, "accuracy": study.results[-1].accuracy}
        return figures


def export_training_plan(spec, row_counts):
    """Return the initial weights and every setting that `spec`'s learner would use, as arrays."""
    learner = StudyComponents.from_spec(spec).learner
    state = learner.initialize_state(derive_seed(SEED, 1, "weights"), row_counts)
    round_indices = range(learner.round_count)
    return {
        **{name: state[name] for name in ("weights", "pace", "decay")},
        "learning_rates": list(map(learner.get_learning_rate, round_indices)),
        "momenta": list(map(learner.get_round_momentum, round_indices)),
        "max_gradient_norm": MAX_GRADIENT_NORM,
        "hidden_width": spec.model.hidden[0],
    }


def measure_flower(spec, site_rows, test_rows, max_round_count=math.inf):
    """Train as `spec` says with Flower's `start_server`, from the moment that all have joined."""
    plan = export_training_plan(spec, np.array([len(labels) for _, labels in site_rows]))
    round_count = min(len(plan["momenta"]), max_round_count)
    pooled = np.concatenate([features for features, _ in site_rows])
    scaling = {"centre": pooled.mean(0), "spread": pooled.std(0).clip(1e-6)}
    with FlowerProcesses(SITE_COUNT, 0, 0) as flower:
        np.savez(flower.directory / "plan.npz", **plan, round_count=round_count)
        for name, (features, labels) in [*enumerate(site_rows), ("test", test_rows)]:
            inputs = ScaledInputs(features, scaling)[np.arange(len(labels))]
            np.savez(flower.directory / f"{name}.npz", x=inputs, y=labels)
        address = "{}:{}".format(*flower.address)
        server = flower.start_program("python", FLOWER_SCRIPT, "server", address, flower.directory)
        flower.wait_for_server()
        with FaultProxy(address, BITS_PER_SECOND, ROUND_TRIP_SECONDS) as proxy:
            flower.variables |= {"grpc_proxy": f"http://{proxy.address}", "no_grpc_proxy": ""}
            for index in range(SITE_COUNT):
                arguments = FLOWER_SCRIPT, "site", address, flower.directory
                flower.start_program("python", *arguments, site_index=index)
            wait_until(lambda: server.poll() is not None, flower.directory)
            if server.returncode or proxy.connection_count < SITE_COUNT:
                exit_with_log("Flower failed, or bypassed the emulated links", flower.directory)
            with np.load(flower.directory / "result.npz") as result:
                figures = summarize_run(result["round_times"].tolist(), proxy)
                return figures | {"accuracy": float(result["accuracy"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quick", action="store_true", help="4 rounds, on a tenth of the sizes")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    arguments = parser.parse_args()
    divisor, options = (10, {"rounds": 4}) if arguments.quick else (1, {})
    data = load_data(60_000 // divisor)
    no_noise = {"learner": "fedavg", "privacy": {"epsilon": math.inf}, "options": options}
    results = {}
    if "study" in arguments.only:
        spec = make_spec(HIDDEN_WIDTH, **no_noise)
        ours, flower = measure_fedmend(spec, *data), measure_flower(spec, *data)
        results |= {
            "study_speedup": flower["training_seconds"] / ours["training_seconds"],
            "bytes_ratio": ours["bytes"] / flower["bytes"],
            "accuracy_gap": flower["accuracy"] - ours["accuracy"],
            # Flower's side has no counterpart of loading, scaling and assessment.
            "speedup_with_all_phases": flower["training_seconds"] / ours["study_seconds"],
            "fedmend": ours,
            "flower": flower,
        }
    if "defaults" in arguments.only:
        results["defaults"] = measure_fedmend(make_spec(HIDDEN_WIDTH, options=options), *data)
    if "large" in arguments.only:
        spec = make_spec(LARGE_HIDDEN_WIDTH // divisor, **no_noise)
        ours = measure_fedmend(spec, *data, LARGE_ROUND_COUNT)
        flower = measure_flower(spec, *data, LARGE_ROUND_COUNT)
        del flower["accuracy"]
        speedup = flower["seconds_per_round"] / ours["seconds_per_round"]
        results["large"] = {"round_speedup": speedup, "fedmend": ours, "flower": flower}
    if "transfer" in arguments.only:
        transfer = network_transfer.compare_rates(100 // divisor, ROUND_TRIP_SECONDS)
        results["transfer"] = asyncio.run(transfer)
    print_report(results, arguments.json)


if __name__ == "__main__":
    main()
