"""Tallies and progress in a private study."""

import json

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend.study.ledger import GrantState
from fedmend_agent.grants import offers
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.work.row_hashes import get_holdout_mask
from tests.support.site_fixtures import (
    TABLE_DATA,
    OfflineSite,
    make_patient_rows,
    make_review_study,
    write_rows,
)

SPEC = make_review_study(epsilon=8, stages=25)


@pytest.fixture
def exact_counts(monkeypatch):
    """The table of each tally before its noise."""
    tables, release_tally = [], tallies.private_tally.release_tally

    def record_counts(grant, counts, plan, noise):
        tables.append(counts)
        return release_tally(grant, counts, plan, noise)

    monkeypatch.setattr(tallies.private_tally, "release_tally", record_counts)
    return tables


def answer_cases(site, count, grant_name="heart-1"):
    site.record_answers(dict.fromkeys(range(1, count + 1), "yes"), grant_name=grant_name)


def test_only_first_case_of_each_patient_is_tallied(tmp_path, exact_counts):
    ids = [f"{number:03}" for number in range(30)]
    rows = [row | {"person": f"p{index // 4}"} for index, row in enumerate(make_patient_rows(ids))]
    spec = make_review_study(epsilon=8, data=TABLE_DATA | {"group": "person"})
    site = OfflineSite(tmp_path, spec, data_path=write_rows(tmp_path / "rows.csv", rows))
    for stage, review_count in ((1, 3), (2, 5)):
        grant = site.offer_grant(review_count, stage)
        answer_cases(site, review_count, f"heart-{stage}")
        report = site.reconcile_grant(grant)
        assert report.with_tally(report.tally).reviewed == review_count

    assert site.get_worklist() == ["000", "004", "008"]
    assert site.get_worklist("heart-2") == ["001", "005", "009", "012", "016"]
    assert [counts.sum() for counts in exact_counts] == [3, 2]
    (study,) = json.loads(site.run_command("privacy", "--json"))["studies"]
    assert study["fraction_spent"] == pytest.approx(0.12)


@pytest.mark.parametrize(("stage", "study_uid"), [(2, "heart"), (1, "another uid")])
def test_case_listed_again_after_undo_is_not_tallied_again(
    tmp_path, exact_counts, stage, study_uid
):
    site = OfflineSite(tmp_path, SPEC)
    grant = site.offer_grant()
    answer_cases(site, 10)
    tally = site.reconcile_grant(grant).tally
    site.run_command("labels", "undo", "--batch", 1)
    assert site.reconcile_grant(grant).tally == tally

    second_grant = site.offer_grant(12, stage, study_uid=study_uid)
    second_name = "heart-2" if stage == 2 else "heart-1.2"
    assert site.get_worklist(second_name)[:10] == site.get_worklist()
    answer_cases(site, 12, second_name)
    offers.reconcile_grant(site.store, study_uid, second_grant)

    assert [counts.sum() for counts in exact_counts] == [10, 2]


def test_tally_of_one_case_has_noise_and_is_not_withheld(tmp_path, exact_counts):
    site = OfflineSite(tmp_path, SPEC)
    with site.store.write() as session:
        accounts.create_account(session, SPEC, secret=bytes(32))
    noise_values = []
    for stage in range(1, 26):
        grant = site.offer_grant(1, stage)
        answer_cases(site, 1, f"heart-{stage}")
        noise_values.append(
            site.reconcile_grant(grant).tally.noisy_counts - exact_counts[-1].ravel()
        )

    assert np.std(noise_values) == pytest.approx(tallies.get_tally_cost(SPEC) ** -0.5, rel=0.25)
    assert len(np.unique(noise_values, axis=0)) == 25


@pytest.mark.parametrize("row_count", [29, 30])
def test_short_worklist_reports_quarters_of_the_full_grant(tmp_path, row_count):
    site = OfflineSite(tmp_path, SPEC, ids=[f"p{number}" for number in range(row_count)])
    grant, progress = site.offer_grant(100), [0]
    for number in range(1, row_count + 1):
        site.record_answers({number: "no"})
        report = site.reconcile_grant(grant, reviewed=progress[-1])
        progress.append(report.reviewed)

    assert list(dict.fromkeys(progress)) == [0, 25, 50, 75, 100]
    assert report.state is GrantState.COMPLETED
    assert site.describe_grant()["charged"] == row_count


def test_coordinator_cannot_probe_the_size_of_a_short_worklist(tmp_path):
    site = OfflineSite(tmp_path, SPEC)
    grant = site.offer_grant(100)
    assert [site.reconcile_grant(grant, reviewed=n).reviewed for n in (29, 30, 0)] == [29, 30, 0]

    answer_cases(site, 17)
    assert site.reconcile_grant(grant, state=GrantState.EXPIRED).reviewed == 50
    assert site.reconcile_grant(grant, state=GrantState.EXPIRED, reviewed=50).tally.noisy_counts


def test_empty_worklist_stays_open_until_a_reader_closes_it(tmp_path):
    site = OfflineSite(tmp_path, SPEC)
    grant = site.offer_grant(held_out=range(30))
    assert site.reconcile_grant(grant) == grant

    answer_unread_cases(site.store, "simulated reviewer", lambda sample, label: label)
    report = site.reconcile_grant(grant)
    assert (report.state, report.reviewed, report.tally) == (GrantState.COMPLETED, 0, None)


@pytest.mark.parametrize("stage", [0, 26])
def test_grant_for_unplanned_stage_raises_invalid_error(tmp_path, stage):
    with pytest.raises(InvalidError, match=r"`budget\.stages` is 25"):
        OfflineSite(tmp_path, SPEC).offer_grant(stage=stage)


def test_removing_a_row_without_id_moves_no_other_row_between_pools(tmp_path):
    spec = make_review_study(epsilon=8, data={"kind": "table", "features": ["age"]})
    rows = [{"age": index % 3, "label": ("no", "yes")[index % 2]} for index in range(300)]
    site = OfflineSite(tmp_path, spec, data_path=write_rows(tmp_path / "rows.csv", rows))

    def count_rows_by_content_and_pool():
        dataset = site.site_directory.load_dataset(spec)
        cells = 4 * dataset.features[:, 0].astype(int) + 2 * dataset.labels
        return np.bincount(cells + get_holdout_mask(spec, dataset))

    counts = count_rows_by_content_and_pool()
    write_rows(site.data_path, rows[:0:-1])

    assert counts.min() > 0
    assert np.abs(counts - count_rows_by_content_and_pool()).sum() == 1


def test_declined_grant_has_no_tally_and_costs_nothing(tmp_path):
    site = OfflineSite(tmp_path, SPEC)
    grant = site.offer_grant(100)
    site.run_command("grants", "decline")
    report = site.reconcile_grant(grant)

    assert (report.state, report.reviewed, report.tally) == (GrantState.DECLINED, 0, None)
    assert json.loads(site.run_command("privacy", "--json"))["total"]["epsilon_spent"] == 0
