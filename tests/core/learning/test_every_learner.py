"""The contract of `Learner`, checked for every built-in learner."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load, save

from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.learning import LEARNERS
from fedmend.selection import SELECTORS
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase, Replies
from fedmend_workbench.simulation.driver import simulate_arm
from tests.support.learners import (
    LEARNER_NAMES,
    compute_accuracy,
    iterate_rounds,
    make_engine,
    make_noisy_sites,
    run_training,
)
from tests.support.scenarios import make_arm, make_corpus, make_instance

pytestmark = pytest.mark.parametrize("learner_name", LEARNER_NAMES)
ROW_COUNTS = [61, 37, 83, 47]


def test_training_on_noisy_labels_reaches_high_accuracy(learner_name):
    engine = make_engine(learner_name, {"rounds": 30})
    site_data, true_labels = make_noisy_sites(ROW_COUNTS, 0.2)
    state = run_training(engine, site_data)
    assert compute_accuracy(engine, state, site_data.features, true_labels) > 0.9


def extract_site(site_data, site_index):
    """Return one site of `site_data` as its own `SiteData`, with empty memory."""
    is_in_site = site_data.row_site_indices == site_index
    row_fields = ("features", "labels", "reviewed", "held_out")
    return replace(
        site_data,
        sites=(site_data.sites[site_index],),
        total_row_counts=site_data.total_row_counts[[site_index]],
        capacity=site_data.capacity[[site_index]],
        memory={},
        **{name: getattr(site_data, name)[is_in_site] for name in row_fields},
    )


def test_block_reply_equals_the_replies_of_individual_sites(learner_name):
    engine = make_engine(learner_name)
    site_data, _ = make_noisy_sites(ROW_COUNTS, [0, 0.1, 0.5, 0.4])
    site_data.reviewed[::7] = True
    data_by_site = {
        site: extract_site(site_data, index) for index, site in enumerate(site_data.sites)
    }
    for plan, (block,), _ in iterate_rounds(engine, site_data):
        individual_replies = Replies.concatenate(
            next(execute_task(engine.components, data_by_site[site], plan.task, (site,)))
            for site in plan.sites
        )
        for name, values in block.arrays.items():
            actual = individual_replies.arrays[name]
            np.testing.assert_allclose(actual, values, rtol=2e-3, atol=1e-5)


def test_replies_match_declared_fields_with_shapes_independent_of_row_counts(learner_name):
    def iterate_reply_shapes(row_counts):
        site_data, _ = make_noisy_sites(row_counts)
        for plan, replies, _ in iterate_rounds(make_engine(learner_name), site_data):
            assert replies[0].arrays.keys() == plan.fields.keys()
            assert all(field.description.endswith(".") for field in plan.fields.values())
            yield {name: values.shape[1:] for name, values in replies[0].arrays.items()}

    assert list(iterate_reply_shapes(ROW_COUNTS)) == list(iterate_reply_shapes([5, 6, 200]))


@pytest.mark.parametrize("min_rows", [MIN_ROWS, 12])
def test_class_below_min_rows_is_withheld_even_if_batches_repeat_rows(learner_name, min_rows):
    small_row_count = min_rows + 1
    site_data, _ = make_noisy_sites([small_row_count, 200, 200], 0)
    site_data = replace(site_data, min_rows=min_rows)
    small_site_labels = np.arange(small_row_count) % 3
    example_indices = [np.argmax(site_data.labels[-200:] == label) for label in small_site_labels]
    site_data.features[:small_row_count] = site_data.features[-200:][example_indices]
    site_data.labels[:small_row_count] = small_site_labels
    class_statistics = [
        replies[0].arrays[name]
        for plan, replies, _ in iterate_rounds(make_engine(learner_name, {"rounds": 20}), site_data)
        for name, field in plan.fields.items()
        if field.support
    ]
    assert bool(class_statistics) == (learner_name in ("fedlnl", "rofl", "s-adaptation", "site-em"))
    assert not any(values[0].any() for values in class_statistics[-2:])
    assert all(values[1].any() for values in class_statistics[-2:])


def test_resuming_from_saved_state_and_site_memory_gives_the_same_result(learner_name):
    (site_data, _), checkpoints = make_noisy_sites(ROW_COUNTS, [0, 0.1, 0.5, 0.4]), []
    for _, _, state in iterate_rounds(make_engine(learner_name), site_data):
        groups = {name: save(group) for name, group in state.groups.items()}
        checkpoints.append((state.serialize_header(), groups, save(site_data.memory)))
    for header, groups, memory in checkpoints[:-1:2]:
        restored = State.from_header(header, {name: load(group) for name, group in groups.items()})
        restored_site_data = replace(site_data, memory=load(memory))
        resumed = run_training(make_engine(learner_name), restored_site_data, restored)
        np.testing.assert_equal(resumed.groups["training"], state.groups["training"])


def test_aggregation_does_not_modify_the_previous_state(learner_name):
    site_data, _ = make_noisy_sites(ROW_COUNTS)
    history = [
        (state.groups["training"], deepcopy(state.groups["training"]))
        for _, _, state in iterate_rounds(make_engine(learner_name), site_data)
    ]
    for state, snapshot in history:
        np.testing.assert_equal(state, snapshot)


def test_training_does_not_modify_labels_or_features(learner_name):
    site_data, _ = make_noisy_sites(ROW_COUNTS, [0, 0, 0.5, 0.4])
    for values in (site_data.labels, site_data.reviewed, site_data.features):
        values.flags.writeable = False
    original_labels = site_data.labels.copy()
    run_training(make_engine(learner_name, {"rounds": 20}), site_data)
    assert (site_data.labels == original_labels).all()
    assert not site_data.reviewed.any()


def build_dropout_model(input_shape, class_count):
    return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(*input_shape, class_count))


def test_dropout_is_reproducible_and_leaves_the_global_torch_generator_unchanged(learner_name):
    base = make_engine(learner_name, {"rounds": 3}).components
    custom_model = base.spec.model.model_copy(update={"kind": "custom", "name": "dropout"})
    components = StudyComponents.from_spec(
        base.spec.model_copy(update={"model": custom_model}),
        models={"dropout": build_dropout_model},
        learners={learner_name: type(base.learner)},
    )
    models = []
    for _ in range(2):
        torch.rand(1)  # Each run starts from a different global state.
        rng_state = torch.get_rng_state()
        state = run_training(Engine(components, 7), make_noisy_sites([9, 9])[0])
        assert torch.equal(torch.get_rng_state(), rng_state)
        models.append(state.groups["model"])
    np.testing.assert_equal(*models)


@pytest.mark.parametrize("magnitude", [-50, 1e18, 3e38])
def test_one_adversarial_site_of_twelve_cannot_control_the_model(learner_name, magnitude):
    """The site claims 10⁹ rows, and sends its reply times a negative `magnitude`, or a constant."""
    engine = make_engine(learner_name, {"rounds": 30})
    site_data, true_labels = make_noisy_sites([30] * 12, 0.1)
    state = engine.initialize_state()
    while state.phase is not Phase.ASSESS:
        plan = engine.plan_step(state, site_data.sites)
        (block,) = execute_task(engine.components, site_data, plan.task, plan.sites)
        if state.phase is Phase.DESCRIBE:
            block.arrays["rows"][0] = 10**9
        elif plan.sites[0] == "site-0":
            for values in block.arrays.values():
                if values.dtype.kind == "f":
                    values[0] = magnitude * values[0] if magnitude < 0 else magnitude
        plan.validate_replies(block)
        state = engine.apply_replies(state, [block], Ledger(0)).state
    assert compute_accuracy(engine, state, site_data.features, true_labels) > 0.85


def test_cnn_with_batch_norm_trains_to_finite_values(learner_name):
    model_spec, shape = {"kind": "cnn", "hidden": [8], "batch_norm": True}, (1, 8, 8)
    engine = make_engine(learner_name, {"rounds": 4, "batch_size": 6}, shape, model=model_spec)
    model = run_training(engine, make_noisy_sites([6, 7], 0.2, shape)[0]).groups["model"]
    assert all(np.isfinite(values).all() for values in model.values())
    assert model["counters"].dtype == np.int64
    assert model["counters"].min() >= 4


def test_sites_with_one_class_apiece_train_to_finite_weights(learner_name):
    engine = make_engine(learner_name, classes=["no", "yes"])
    site_data, _ = make_noisy_sites([5, 5, 9])
    site_data.labels[:] = site_data.row_site_indices % 2
    assert np.isfinite(run_training(engine, site_data).groups["model"]["weights"]).all()


def test_every_selector_reduces_label_errors_with_this_learner(learner_name):
    arms = [make_arm(selector_name, learner_name) for selector_name in SELECTORS]
    budget = {"stages": 1, "reviews_per_stage": 60}
    instance, training_cache = make_instance(make_corpus(320), arms=arms, budget=budget), {}
    for arm in instance.scenario.arms:
        before, after = simulate_arm(instance, arm, training_cache)
        assert 0 < after["reviewed"] <= 60, arm.name
        assert after["errors"] < before["errors"], arm.name


def test_option_keys_do_not_collide_with_any_selector(learner_name):
    learner_class = type(make_engine(learner_name).components.learner)
    assert learner_name == "known-matrix" or learner_class is LEARNERS[learner_name]
    for selector_class in SELECTORS.values():
        assert not learner_class.Options.get_keys() & selector_class.Options.get_keys()
