"""Live studies on the sites' own predictions, and from pretrained weights."""

import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import softmax

from fedmend.engine.task_execution import execute_task
from fedmend.errors import ConflictError
from fedmend.models.export import ExportedModel
from fedmend_agent.work.extensions import Extensions
from tests.support.given_predictions import PredictedRows, create_study, review_until_complete
from tests.support.studies import make_blobs, make_study

pytestmark = pytest.mark.anyio


def make_rows(error_rates, rows_per_site):
    """Return rows of four classes, whose probabilities favour the true one with much overlap."""
    rng = np.random.default_rng(0)
    sites = np.repeat(np.arange(len(error_rates)), rows_per_site)
    true_labels = rng.integers(4, size=len(sites))
    is_wrong = rng.random(len(sites)) < np.take(error_rates, sites)
    labels = (true_labels + is_wrong * rng.integers(1, 4, len(sites))) % 4
    evidence = 2 * np.eye(4)[true_labels] + rng.normal(size=(len(sites), 4))
    return PredictedRows(labels, true_labels, softmax(2 * evidence, axis=1), sites)


async def test_four_sites_fix_nearly_as_many_labels_as_the_pooled_ranking(federation, tmp_path):
    rows = make_rows([0.05, 0.1, 0.2, 0.3], 1_000)
    await create_study(federation, rows, stage_count=3, reviews_per_stage=200, seed=0)
    federation.start_agents()
    _, reviewed = await review_until_complete(federation, rows)
    assert len(set(reviewed)) == len(reviewed) <= 600
    assert (rows.labels != rows.true_labels)[reviewed].sum() >= 0.9 * rows.count_pooled_fixes(600)
    with pytest.raises(ConflictError, match="no model to export"):
        await federation.call_operator("export", "own", tmp_path / "model.safetensors")


async def test_private_study_uses_the_predictions_that_a_site_supplies_between_stages(
    federation, tmp_path
):
    rows = make_rows([0.3, 0.3], 200)
    first_probabilities = np.random.default_rng(1).permutation(rows.probabilities)
    await create_study(federation, replace(rows, probabilities=first_probabilities), 1, 40, 8)
    predictions_by_stage, noise_scales = {}, set()

    def record_and_execute(components, site_data, task, sites, noise):
        noise_scales.add(noise.scale)
        if sites == ("site-0",):
            predictions_by_stage[task.stage] = site_data.predictions
        return execute_task(components, site_data, task, sites, noise)

    def supply_predictions():
        for site, directory in enumerate(federation.site_directories.values()):
            if not (path := directory.path / "new.csv").exists():
                rows.write_table(path, site)
                text = directory.config_file.read_text()
                directory.config_file.write_text(
                    text.replace('# heart = "predictions.csv"', 'own = "new.csv"')
                )

    federation.start_agents(Extensions(execute_task=record_and_execute))
    await review_until_complete(federation, rows, supply_predictions)
    np.testing.assert_allclose(predictions_by_stage[1], first_probabilities[:200], rtol=1e-6)
    np.testing.assert_allclose(predictions_by_stage[2], rows.probabilities[:200], rtol=1e-6)
    assert noise_scales == {1}  # The planned replies fit the budget.


async def test_pretrained_model_trains_over_stages_without_noise(federation, tmp_path):
    tensors = {"layer0.weight": torch.eye(6) / 100, "layer0.bias": -torch.ones(6)}
    tensors |= {"layer1.weight": torch.eye(3, 6), "layer1.bias": torch.zeros(3)}
    save_file(tensors, weights_path := tmp_path / "base.safetensors")
    models = federation.settings["models"] = {"base": weights_path}
    await federation.start_coordinator()
    for seed in range(2):
        features, labels = make_blobs(100, seed=seed)
        np.savez(data_path := tmp_path / f"{seed}.npz", x=features, y=np.take([*"abc"], labels))
        await federation.enroll_site(f"site-{seed}", data_path)
        config_file = federation.site_directories[f"site-{seed}"].config_file
        config_file.write_text(
            f"data = '{data_path}'\nmodels.any = '{weights_path}'\npolicy.max_epsilon = {math.inf}"
        )
    digest = hashlib.sha256(weights_path.read_bytes()).hexdigest()
    model = {"hidden": [6], "weights": digest, "train": ["layer1"]}
    budget = {"stages": 1, "reviews_per_stage": 20}
    await federation.create_study(make_study(model=model, selector="uniform", budget=budget))
    federation.start_agents()
    await federation.complete_study("study", lambda sample_id, label: "a")
    await federation.call_operator("export", "study", path := tmp_path / "model.safetensors")
    exported = ExportedModel.load(path, models)
    state = exported.network.build_module(exported.arrays).state_dict()
    assert exported.arrays["weights"].size == 6 * 3 + 3
    assert torch.equal(state["layer0.weight"], tensors["layer0.weight"])
    assert (state["layer1.weight"] - tensors["layer1.weight"]).abs().max() > 0.1
