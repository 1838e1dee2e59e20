"""Fine-tuning the last block of facebook/dinov2-small, against studies on its frozen features.

    python benchmarks/fine_tuning.py [--size 28] [--rounds 80] [--seeds 1] [--epsilon inf]

Three simulated sites hold 1,800 Fashion-MNIST images with true labels, and 1,200 others test.
"""

import argparse
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedmend.engine.components import StudyComponents
from fedmend.models.encoders.loading import load_encoder, pin_encoder
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.scenario.build import build_base_study, build_instance
from fedmend_workbench.scenario.spec import Scenario
from fedmend_workbench.simulation.driver import Simulation


def make_scenario(options, model, **learner_options):
    data = {"source": "fashion-mnist", "rows": 3_000, "validation": 0.4}
    settings = {
        "data": data | {"image_size": options.size},
        "sites": {"count": 3},
        "model": model,
        "budget": {"stages": 0},
        "privacy": {"epsilon": options.epsilon},
        "arms": [{"name": "only", "selector": "random", "options": learner_options}],
    }
    return Scenario.from_dict(settings, "benchmark")


def build_simulation(scenario, corpus, seed):
    instance = build_instance(scenario, corpus, seed)
    spec = instance.build_study_spec(scenario.arms[0])
    return Simulation(instance, StudyComponents.from_spec(spec), {})


def print_accuracy(name, scenario, corpus, seed_count):
    start_time = time.process_time()
    runs = [build_simulation(scenario, corpus, seed).run() for seed in range(seed_count)]
    accuracies = " ".join(f"{run[-1]['accuracy']:.1%}" for run in runs)
    cpu_seconds = (time.process_time() - start_time) / seed_count
    print(f"{name}: {accuracies}; {cpu_seconds:.0f} CPU seconds", flush=True)


def embed_corpus(scenario, corpus):
    """Return `corpus` with the encoder's pooled features. `scenario` must train no block."""
    network = StudyComponents.from_spec(build_base_study(scenario, corpus)).network
    inputs = network.prepare_inputs(corpus.train.features, network.fixed_scaling)
    train = replace(corpus.train, features=inputs[np.arange(len(corpus.train.labels))])
    return replace(corpus, train=train, test=None)


def count_changed_tensors(scenario, corpus):
    """Return how many of the encoder's tensors differ in the export of `scenario`."""
    simulation = build_simulation(scenario, corpus, 0)
    result, _ = simulation.run_stage(simulation.engine.initialize_state())
    model = simulation.engine.export_model(result.state)
    state = model.network.build_module(model.arrays).encoder.state_dict()
    pretrained = load_encoder(scenario.model.encoder).module.state_dict()
    return sum(not torch.equal(state[name], tensor.cpu()) for name, tensor in pretrained.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=28, help="a multiple of the patch size, 14")
    parser.add_argument("--rounds", type=int, default=80, help="of fine-tuning")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epsilon", type=float, default=math.inf)
    options = parser.parse_args()
    model = {"encoder": pin_encoder("facebook/dinov2-small").model_dump()}
    frozen = make_scenario(options, model | {"train_blocks": 0})
    with tempfile.TemporaryDirectory() as directory:
        images = load_corpus(frozen.data, Path(directory))
    features = embed_corpus(frozen, images)
    for kind in ("linear", "mlp"):
        scenario = make_scenario(options, {"kind": kind})
        print_accuracy(f"{kind} on frozen features", scenario, features, options.seeds)
    scenario = make_scenario(options, model, rounds=options.rounds)
    print_accuracy("last block", scenario, images, options.seeds)
    changed_count = count_changed_tensors(make_scenario(options, model, learning_rate=0), images)
    print(f"tensors changed at a learning rate of zero: {changed_count}")


if __name__ == "__main__":
    main()
