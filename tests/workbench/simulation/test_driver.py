import numpy as np
import pytest

from fedmend.learning import LEARNERS
from fedmend.selection import SELECTORS
from fedmend.study.spec import DEFAULT_LEARNER
from fedmend_workbench.scenario.arms import build_components
from fedmend_workbench.scenario.spec import Arm
from fedmend_workbench.simulation.driver import Simulation, simulate_arm
from tests.support.scenarios import make_arm, make_instance


def run_arm(instance, selector, training_cache=None, learner="fedavg"):
    records = simulate_arm(instance, Arm(**make_arm(selector, learner)), training_cache)
    return [record | {"seconds": None} for record in records]


def get_first_stage_evidence(instance, selector="gpaec"):
    spec = instance.build_study_spec(Arm(**make_arm(selector)))
    simulation = Simulation(instance, build_components(spec), {})
    return simulation.run_stage(simulation.engine.initialize_state())[0].situation.evidence


def count_errors(instance, *sites):
    is_wrong = instance.given_labels != instance.true_labels
    return sum(is_wrong[instance.get_row_slice(site)].sum() for site in sites)


@pytest.mark.parametrize("selector", [*SELECTORS, "oracle"])
def test_every_selector_runs_with_consistent_review_and_error_counts(selector):
    instance = make_instance(unreliable={"sites": 2}, reviewers={"error_rate": 0.2})
    records = run_arm(instance, selector)
    assert len(records) == 3
    assert 0 == records[0]["reviewed"] < records[2]["reviewed"] <= 200
    assert records[2]["reviewed"] == sum(sum(record["grants"].values()) for record in records)
    for record in records:
        assert record["errors"] == records[0]["errors"] - record["fixed"] + record["broken"]


def test_oracle_grants_the_noisiest_honest_sites():
    honest = make_instance()
    first, second, third, *_ = sorted(honest.sites, key=lambda site: -count_errors(honest, site))
    records = run_arm(make_instance(unreliable={"sites": [first]}), "oracle")
    assert [record["grants"] for record in records] == [{}, {second: 100}, {third: 100}]
    assert records[2]["fixed"] == count_errors(honest, second, third)


@pytest.mark.parametrize("behaviour", ["inflate", "consistent", "forge", "idle", "inflate-and-fix"])
def test_reviews_at_unreliable_sites_are_charged_even_if_they_fix_nothing(behaviour):
    unreliable = {"sites": [0, 1], "behaviour": behaviour}
    instance = make_instance(unreliable=unreliable, budget={"stages": 1, "reviews_per_stage": 800})
    last_record = run_arm(instance, "uniform")[-1]
    assert last_record["reviewed"] == 800
    assert (last_record["unreliable_reviews"], last_record["honest_share"]) == (200, 0.75)
    unreliable_errors = count_errors(instance, "site-0", "site-1")
    assert last_record["errors"] == (0 if behaviour == "inflate-and-fix" else unreliable_errors)


def test_falsification_changes_only_the_unreliable_sites_evidence():
    noise = {"kind": "symmetric", "rate": [0.2, 0.4], "clean_sites": [0]}
    truthful, inflated, forged = (
        get_first_stage_evidence(
            make_instance(noise=noise, unreliable={"sites": [0], "behaviour": behaviour})
        )
        for behaviour in ("idle", "inflate", "forge")
    )
    assert truthful["loss"].argmin() == 0 == forged["loss"].argmax()
    assert inflated["loss"][0] in np.sort(truthful["loss"])[-2:]
    assert (inflated["sketches"] == truthful["sketches"]).all()
    assert not np.allclose(forged["sketches"][0], truthful["sketches"][0])
    for name, values in truthful.items():
        assert (inflated[name][1:] == values[1:]).all()
        assert (forged[name][1:] == values[1:]).all()


def test_capacity_limits_grant_size():
    records = run_arm(make_instance(sites={"count": 8, "capacity": 30}), "random")
    assert sorted(records[1]["grants"].values()) == [10, 30, 30, 30]


def test_reported_correlation_uses_true_error_rates():
    instance = make_instance()
    expected = np.corrcoef(
        get_first_stage_evidence(instance, "loss")["loss"],
        instance.compute_error_rates(instance.given_labels),
    )
    assert run_arm(instance, "loss")[1]["correlations"] == {"loss": pytest.approx(expected[0, 1])}


@pytest.mark.parametrize("selector", SELECTORS)
def test_training_cache_does_not_change_results(selector):
    instance, training_cache = make_instance(), {}
    run_arm(instance, "oracle", training_cache, DEFAULT_LEARNER)
    assert training_cache
    uncached_records = run_arm(instance, selector, None, DEFAULT_LEARNER)
    assert run_arm(instance, selector, training_cache, DEFAULT_LEARNER) == uncached_records


def test_training_cache_has_a_separate_entry_for_each_learner():
    instance, training_cache = make_instance(budget={"stages": 0}), {}
    for learner in LEARNERS:
        run_arm(instance, "random", training_cache, learner)
    assert len(training_cache) == len(LEARNERS)


def test_correcting_labels_raises_accuracy():
    noise, budget = {"kind": "flip", "rate": 0.7}, {"stages": 1, "reviews_per_stage": 800}
    before, after = run_arm(make_instance(noise=noise, budget=budget, options={}), "uniform")
    assert before["accuracy"] < 0.2 < 0.95 < after["accuracy"]
