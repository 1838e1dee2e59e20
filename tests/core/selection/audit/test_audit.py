import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmend.selection.audit import explanations
from fedmend.selection.audit.sizing import MIN_GRANT_SIZE
from fedmend.site.label_ranking import BIN_SCORES
from fedmend.study.ledger import GrantState, Ledger, Tally
from fedmend.study.tasks import MAX_COUNT
from tests.support.audits import SyntheticConsortium, get_scores
from tests.support.situations import get_grant_sizes, make_selector

ERROR_RATES = [0, 0, 0, 0.1, 0.1, 0.2, 0.4, 0.4]
AUDIT = make_selector("audit")


def assert_within_limits(situation, selection):
    sizes = get_grant_sizes(selection)
    assert sum(sizes.values()) <= situation.reviews
    assert len(sizes) <= (situation.max_sites or len(situation.sites))
    for site_index, size in sizes.items():
        assert min(MIN_GRANT_SIZE, situation.reviews) <= size or size == situation.room[site_index]
        assert 0 < size <= situation.room[site_index]
    assert all(0 <= grant.random_slice <= grant.reviews for grant in selection.grants)
    assert len({len(scores) for scores in selection.scores.values()}) == 1
    low, rate, high = (
        get_scores(selection, f"error_rate{suffix}") for suffix in ("_low", "", "_high")
    )
    assert (np.diff([low * 0, low, rate, high], axis=0) >= 0).all()
    json.dumps([selection.scores, selection.memory], allow_nan=False)


def assert_only_spot_checks(selections, site_index):
    assert all(
        get_grant_sizes(selection).get(site_index, 0) <= MIN_GRANT_SIZE for selection in selections
    )


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 80)), min_size=1, max_size=6),
    st.integers(5, 80),
    st.integers(0, 150),
    st.none() | st.integers(1, 4),
)
def test_grants_respect_budget_room_and_max_sites(sites, row_count, reviews, max_sites):
    error_rates, capacity = zip(*sites, strict=True)
    consortium = SyntheticConsortium(error_rates, row_count)
    for later_reviews in (reviews, 0):
        room = np.minimum((~consortium.is_reviewed).sum(1), capacity)
        situation = consortium.build_situation(
            reviews, later_reviews, room=room, max_sites=max_sites
        )
        selection = AUDIT.select(situation)
        assert_within_limits(situation, selection)
        assert (get_scores(selection, "error_rate_high") <= 1).all()
        consortium.apply_selection(selection)


EXTREME_COUNTS = st.sampled_from([0, 1, 7, MAX_COUNT])
EXTREME_FLOATS = st.sampled_from([0, 1, -1, 1e300, -1e300, 1e-300])
FORGED_VALUES = {
    "loss": EXTREME_FLOATS,
    "entropy": EXTREME_FLOATS,
    "excess_loss": EXTREME_FLOATS,
    "agreement": EXTREME_FLOATS,
    "mean_prediction": EXTREME_FLOATS,
    "confident_disagreement": EXTREME_FLOATS,
    "label_scores": EXTREME_COUNTS,
    "disputed_by_label": EXTREME_COUNTS,
    "reviewed": EXTREME_COUNTS,
    "disputed": EXTREME_COUNTS,
}


@pytest.mark.filterwarnings("error")
@given(st.fixed_dictionaries({}, optional=FORGED_VALUES), EXTREME_COUNTS)
def test_extreme_valid_evidence_causes_no_error_and_gets_at_most_half_of_stage(
    forged_values, row_count
):
    consortium = SyntheticConsortium([0.3] * 4, 200)
    for later_reviews in (100, 0):
        forged_evidence = {name: {0: value} for name, value in forged_values.items()}
        situation = consortium.build_situation(100, later_reviews, forged_evidence)
        situation.rows[0] = situation.room[0] = row_count
        selection = AUDIT.select(situation)
        assert_within_limits(situation, selection)
        sizes = get_grant_sizes(selection)
        assert sizes.get(0, 0) <= 50
        assert sum(sizes.values()) - sizes.get(0, 0) >= 40
        consortium.apply_selection(selection)


def test_sites_with_higher_error_rates_get_more_reviews():
    consortium = SyntheticConsortium(ERROR_RATES)
    initial_error_count = consortium.is_wrong.sum()
    consortium.run_stages(4, 150)
    reviews = consortium.is_reviewed.sum(1)
    assert reviews.sum() > 600 - MIN_GRANT_SIZE
    assert initial_error_count - consortium.is_wrong.sum() > 0.85 * 600
    assert reviews[:3].max() <= 600 / 8 / 2 < reviews[6:].min()


def test_first_grant_is_pilot_with_random_slice():
    first, second, *_ = SyntheticConsortium(ERROR_RATES).run_stages(5, 200)
    assert max(get_grant_sizes(first).values()) == 2 * 200 / 8
    assert all(0 < grant.random_slice < grant.reviews for grant in first.grants)
    assert max(get_grant_sizes(second).values()) > 2 * 200 / 8


def test_clean_site_with_shifted_data_gets_only_one_pilot():
    consortium = SyntheticConsortium([0, 0.1, 0.2, 0.2, 0.3], shifted_indices=[0])
    misleading_evidence = {"confident_disagreement": {0: (0.6, 1)}}
    first = AUDIT.select(consortium.build_situation(150, 450, misleading_evidence))
    assert 0 < get_grant_sizes(first)[0] <= 600 / 5 / 2
    consortium.apply_selection(first)
    later_selections = []
    for later_reviews in (300, 150, 0):
        later_selections.append(AUDIT.select(consortium.build_situation(150, later_reviews)))
        consortium.apply_selection(later_selections[-1])
    assert_only_spot_checks(later_selections, 0)
    assert get_scores(later_selections[-1], "error_rate_high")[0] < 0.05
    assert not get_scores(later_selections[-1], "barred")[0]


def test_only_noisy_site_gets_nearly_whole_stage():
    *_, last = SyntheticConsortium([0, 0, 0.4]).run_stages(3, 100)
    assert get_grant_sizes(last)[2] > 85


def test_single_stage_study_spends_whole_budget():
    (selection,) = SyntheticConsortium([0.02] * 9 + [0.5]).run_stages(1, 500)
    assert sum(get_grant_sizes(selection).values()) > 500 - MIN_GRANT_SIZE


def test_intervals_contain_true_rate_and_narrow_after_reviews():
    is_covered, widths = [], []
    for seed in range(4):
        consortium = SyntheticConsortium(ERROR_RATES, seed=seed)
        for later_reviews in (600, 300, 0):
            selection = AUDIT.select(consortium.build_situation(300, later_reviews))
            low, high = (
                get_scores(selection, f"error_rate_{suffix}") for suffix in ("low", "high")
            )
            true_rates = consortium.is_wrong.mean(1)
            is_covered += [*((low <= true_rates) & (true_rates <= high))]
            widths.append((high - low).mean())
            consortium.apply_selection(selection)
    assert np.mean(is_covered) > 0.85
    assert np.mean(widths[2::3]) < np.mean(widths[::3]) / 2


def test_yield_below_min_yield_leaves_only_spot_checks():
    consortium = SyntheticConsortium([0, 0, 0], 300)
    first, *_, last = consortium.run_stages(4, 150)
    assert "the model's guess" in first.advice
    assert "no longer pays" not in first.advice
    assert sum(get_grant_sizes(first).values()) == 150
    assert "More review no longer pays" in last.advice
    assert all(grant.reviews == MIN_GRANT_SIZE for grant in last.grants)
    assert Ledger(600, consortium.grants).spent < 450


def test_idle_site_is_barred_after_pilot():
    consortium = SyntheticConsortium([0.45] + [0.3] * 4, idle_indices=[0])
    first, *later_selections = consortium.run_stages(4, 150)
    assert 0 in get_grant_sizes(first)
    assert not any(0 in get_grant_sizes(selection) for selection in later_selections)
    assert get_scores(later_selections[-1], "barred").tolist() == [1, 0, 0, 0, 0]
    assert (
        "No reviews go to s0000: the corrections claimed do not show" in later_selections[-1].advice
    )


def test_idle_site_with_forged_disputed_count_loses_trust_through_excess_loss():
    consortium = SyntheticConsortium([0.4, 0.2, 0.2, 0.1, 0], 400, idle_indices=[0])
    for _ in range(3):
        selection = AUDIT.select(consortium.build_situation(150, 1_000, {"disputed": {0: 0}}))
        consortium.apply_selection(selection)
    assert (get_scores(selection, "trust") < 0.5).tolist() == [1, 0, 0, 0, 0]


def test_loss_contradicting_gradient_bars_site_and_lowers_later_trust():
    consortium = SyntheticConsortium([0.3] * 3)
    forged = AUDIT.select(consortium.build_situation(90, 900, {"loss": {1: 3.0}}))
    assert 1 not in get_grant_sizes(forged)
    assert "No reviews go to s0001: the reported loss and entropy contradict" in forged.advice
    consortium.apply_selection(replace(forged, grants=()))
    honest = AUDIT.select(consortium.build_situation(90, 900))
    assert not get_scores(honest, "barred").any()
    assert get_scores(honest, "trust")[1] < 0.5 < get_scores(honest, "trust")[0]


def test_inflating_loss_and_entropy_equally_does_not_increase_grant():
    consortium = SyntheticConsortium(ERROR_RATES)
    evidence = consortium.compute_evidence()
    forged_evidence = {name: {3: evidence[name][3] + 2} for name in ("loss", "entropy")}
    honest = AUDIT.select(consortium.build_situation(200, 800))
    forged = AUDIT.select(consortium.build_situation(200, 800, forged_evidence))
    assert get_grant_sizes(forged).get(3, 0) <= get_grant_sizes(honest)[3]


def test_honest_sites_are_not_barred():
    for seed in range(5):
        selections = SyntheticConsortium(ERROR_RATES, 150, seed).run_stages(4, 80)
        assert not any(get_scores(selection, "barred").any() for selection in selections)


def decline_grant(grant):
    return grant.transition_to(GrantState.DECLINED)


def complete_without_tally(grant):
    return grant.with_progress(grant.reviews).transition_to(GrantState.COMPLETED)


def accept_grant(grant):
    return grant.transition_to(GrantState.ACCEPTED)


@pytest.mark.parametrize("grant_handler", [decline_grant, complete_without_tally, accept_grant])
def test_site_that_reports_no_tally_gets_only_spot_checks(grant_handler):
    first, *later_selections = SyntheticConsortium([0.45] + [0.3] * 3).run_stages(
        3, 120, s0000=grant_handler
    )
    assert 0 in get_grant_sizes(first)
    assert_only_spot_checks(later_selections, 0)


def test_cancelled_grant_does_not_prevent_next_grant():
    consortium = SyntheticConsortium([0.45] + [0.3] * 3)
    selections = consortium.run_stages(
        2, 120, s0000=lambda grant: grant.transition_to(GrantState.CANCELLED)
    )
    assert 0 in get_grant_sizes(selections[1])


def test_site_forging_all_evidence_gets_at_most_half_of_stage():
    def claim_all_changed(grant):
        return replace(complete_without_tally(grant), tally=Tally(grant.reviews))

    consortium, claimed_count = SyntheticConsortium([0.5, 0.1, 0.1, 0.1], 2_000), 0
    for stage in range(3):
        excess_loss = 8 - claimed_count / 300
        forged_evidence = {
            "label_scores": {0: 2_000 * (np.arange(len(BIN_SCORES)) == 0)},
            "confident_disagreement": {0: 1},
            "reviewed": {0: claimed_count},
        }
        forged_evidence |= {
            "excess_loss": {0: excess_loss},
            "loss": {0: excess_loss},
            "entropy": {0: 0},
        }
        selection = AUDIT.select(consortium.build_situation(200, 1_000, forged_evidence))
        size = get_grant_sizes(selection)[0]
        assert size <= 100
        assert size == 100 or not stage
        claimed_count += size
        consortium.apply_selection(selection, s0000=claim_all_changed)


def test_scaled_margins_preserve_standings_of_unreviewed_sites():
    consortium = SyntheticConsortium(ERROR_RATES)
    first = AUDIT.select(consortium.build_situation(0))
    consortium.apply_selection(first)
    consortium.margin *= 3
    second = AUDIT.select(consortium.build_situation(0))
    assert sorted(get_scores(second, "standing")) == sorted(get_scores(first, "standing"))


def test_reviews_override_model_that_learned_label_errors():
    consortium = SyntheticConsortium([0.9, 0.8, 0.7, 0.3, 0.2, 0.1])
    for _ in range(3):
        consortium.margin *= -1
        selection = AUDIT.select(consortium.build_situation(400, 1_000))
        assert not get_scores(selection, "barred").any()
        consortium.apply_selection(selection)
    assert sum(get_grant_sizes(selection).get(index, 0) for index in range(3)) >= 0.9 * 400
    assert all(grant.random_slice > 0.8 * grant.reviews for grant in selection.grants)


def test_absent_site_is_unscored_and_keeps_its_history():
    consortium = SyntheticConsortium([0.45] + [0.3] * 3, idle_indices=[0])
    consortium.apply_selection(AUDIT.select(consortium.build_situation(200, 800)))
    situation = consortium.build_situation(200, 600)
    evidence = {name: values[1:] for name, values in situation.evidence.items()}
    partial_situation = replace(
        situation,
        sites=situation.sites[1:],
        rows=situation.rows[1:],
        room=situation.room[1:],
        class_counts=situation.class_counts[1:],
        evidence=evidence,
    )
    partial_selection = AUDIT.select(partial_situation)
    assert "s0000" not in partial_selection.scores
    consortium.apply_selection(partial_selection)
    assert get_scores(AUDIT.select(consortium.build_situation(200, 400)), "barred")[0]


def test_selection_is_reproducible_and_reasons_derive_from_stored_scores():
    consortium = SyntheticConsortium(ERROR_RATES)
    consortium.run_stages(1, 200)
    situation = consortium.build_situation(200, 200)
    memory = json.dumps(situation.memory)
    selection = AUDIT.select(situation)
    assert json.dumps(situation.memory) == memory
    assert make_selector("audit").select(situation) == selection
    stored_scores = json.loads(json.dumps(selection.scores))
    assert all(
        grant.reason == explanations.format_reason(situation, grant, stored_scores[grant.site])
        for grant in selection.grants
    )
    assert re.fullmatch(
        r"Its \d+ earlier reviews changed \d+ labels, and now about \d+% of its labels are wrong "
        r"\(likely \d+% to \d+%\), so reviewing .* should correct about \d+\.",
        selection.grants[-1].reason,
    )


def count_ranked_reviews_by_label(selection):
    return np.sum([grant.label_quotas for grant in selection.grants], axis=0)


def test_reviews_move_to_the_label_in_which_they_find_errors():
    consortium = SyntheticConsortium([(0.02, 0.5)] * 3, prevalence=(0.5, 0.5))
    fractions = []
    for _ in range(3):
        consortium.margin = consortium.rng.normal(-1, 1, consortium.margin.shape)  # Uninformative.
        selection = AUDIT.select(consortium.build_situation(120, 500))
        quotas = count_ranked_reviews_by_label(selection)
        fractions.append(quotas[1] / quotas.sum())
        consortium.apply_selection(selection)
    assert fractions[0] < 0.7 < 0.9 < fractions[-1]


def test_valuable_true_class_draws_reviews_to_the_other_label():
    consortium = SyntheticConsortium([0.1] * 3, prevalence=(0.5, 0.5))
    consortium.error_values = np.array([1, 20])
    quotas = count_ranked_reviews_by_label(AUDIT.select(consortium.build_situation(150)))
    assert quotas[0] > 0.9 * quotas.sum()


def test_every_site_has_a_chance_of_review_and_every_grant_has_a_random_slice():
    situation = SyntheticConsortium([0, 0.4, 0.4], 300).build_situation(40)
    selections = [AUDIT.select(replace(situation, seed=seed)) for seed in range(40)]
    assert 0 < sum(0 in get_grant_sizes(selection) for selection in selections) < 20
    assert all(grant.random_slice for selection in selections for grant in selection.grants)


def test_clean_labels_have_intervals_that_include_zero():
    consortium = SyntheticConsortium([0, 0], prevalence=(0.97, 0.03))
    estimates = [selection.errors for selection in consortium.run_stages(3, 60)]
    for errors in estimates:
        assert all(
            count.low == 0 for count in (errors.total, *errors.by_site.values(), *errors.by_class)
        )
    assert estimates[0].review_count == 0 < estimates[1].review_count


def test_estimates_by_class_contain_the_true_counts():
    consortium = SyntheticConsortium([(0.05, 0.4)] * 4, prevalence=(0.8, 0.2))
    consortium.run_stages(2, 150)
    errors = AUDIT.select(consortium.build_situation(0)).errors
    true_counts = np.bincount(consortium.labels[consortium.is_wrong])
    for estimate, count in zip(
        (*errors.by_class, errors.total), (*true_counts, true_counts.sum()), strict=True
    ):
        assert 0 < estimate.low <= count <= estimate.high
