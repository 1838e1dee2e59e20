import numpy as np
import pytest

from fedmend.study.ledger import Grant, Tally
from fedmend_workbench.scenario import adversaries
from tests.support.scenarios import make_instance

UNRELIABLE_SITE = "site-0"
HONEST_VALUES = {"loss": np.arange(8.0), "entropy": np.arange(8.0) / 10}
REPLY = {"loss": np.array([1.0]), "entropy": np.array([0.25]), "other": np.array([9])}
ALL_ROWS = np.arange(100)


def make_adversarial_instance(behaviour, **tables):
    return make_instance(unreliable={"sites": [UNRELIABLE_SITE], "behaviour": behaviour}, **tables)


def collect_reported_values(instance, site=UNRELIABLE_SITE, honest_values=HONEST_VALUES):
    replies = [
        adversaries.falsify_assessment(instance, site, stage, REPLY, honest_values)
        for stage in range(30)
    ]
    return {tuple(values.item() for values in reply.values()) for reply in replies}


@pytest.mark.parametrize("behaviour", ["inflate", "inflate-and-fix"])
def test_inflated_loss_and_entropy_are_independent_draws_from_honest_top_quartile(behaviour):
    assert collect_reported_values(make_adversarial_instance(behaviour)) == {
        (6, 0.6, 9),
        (6, 0.7, 9),
        (7, 0.6, 9),
        (7, 0.7, 9),
    }


def test_consistent_adversary_shifts_loss_and_entropy_equally():
    assert collect_reported_values(make_adversarial_instance("consistent")) == {
        (6, 5.25, 9),
        (7, 6.25, 9),
    }


def test_order_of_honest_values_does_not_change_the_result():
    reversed_values = {name: values[::-1] for name, values in HONEST_VALUES.items()}
    instance = make_adversarial_instance("inflate")
    for stage in range(5):
        reply = adversaries.falsify_assessment(
            instance, UNRELIABLE_SITE, stage, REPLY, HONEST_VALUES
        )
        assert reply == adversaries.falsify_assessment(
            instance, UNRELIABLE_SITE, stage, REPLY, reversed_values
        )


def test_idle_forging_and_honest_sites_report_true_assessments():
    assert (
        collect_reported_values(make_adversarial_instance("idle"))
        == collect_reported_values(make_adversarial_instance("forge"))
        == {(1, 0.25, 9)}
    )
    assert collect_reported_values(make_adversarial_instance("inflate"), "site-1") == {(1, 0.25, 9)}


def test_only_a_forging_site_shuffles_its_labels():
    shuffled = adversaries.falsify_labels(
        make_adversarial_instance("forge"), UNRELIABLE_SITE, 1, ALL_ROWS
    )
    assert sorted(shuffled) == list(ALL_ROWS) != list(shuffled)
    assert (
        adversaries.falsify_labels(make_adversarial_instance("forge"), "site-1", 1, ALL_ROWS)
        is ALL_ROWS
    )
    assert (
        adversaries.falsify_labels(
            make_adversarial_instance("inflate"), UNRELIABLE_SITE, 1, ALL_ROWS
        )
        is ALL_ROWS
    )


@pytest.mark.parametrize(("site", "behaviour"), [("site-1", "inflate"), (UNRELIABLE_SITE, "idle")])
def test_honest_and_idle_sites_report_the_true_error_counts(site, behaviour):
    instance = make_adversarial_instance(behaviour)
    row_slice = instance.get_row_slice(site)
    is_wrong = instance.given_labels[row_slice] != instance.true_labels[row_slice]
    expected = Tally(is_wrong.sum(), 30, is_wrong[:30].sum())
    assert (
        adversaries.compute_reported_tally(
            instance, instance.given_labels[row_slice], ALL_ROWS, Grant(1, site, 100, 30, "")
        )
        == expected
    )


def test_inflating_site_with_clean_labels_reports_a_noisy_tally():
    instance = make_adversarial_instance(
        "inflate", noise={"kind": "flip", "rate": 0.4, "clean_sites": [UNRELIABLE_SITE]}
    )
    tally = adversaries.compute_reported_tally(
        instance,
        instance.given_labels[instance.get_row_slice(UNRELIABLE_SITE)],
        ALL_ROWS,
        Grant(1, UNRELIABLE_SITE, 100, 50, ""),
    )
    assert 12 <= tally.random_changed <= 33 <= tally.changed - tally.random_changed <= 48
