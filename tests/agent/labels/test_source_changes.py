"""Which edits of the source hold a study, and which corrections a follow-up study reuses."""

import json

import pytest
from sqlalchemy import delete
from typer.testing import CliRunner

from fedmend.errors import InvalidError
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.commands.app import app
from fedmend_agent.store.sources import CaseFeatures
from fedmend_agent.work import policy
from fedmend_agent.work.refusal import RefusalError
from fedmend_agent.work.study_check import check_site_data
from fedmend_agent.work.study_data import StudyData, load_study_data
from tests.support.site_fixtures import (
    TABLE_DATA,
    OfflineSite,
    make_patient_rows,
    make_review_study,
    write_rows,
)

IDS = [f"{number:03}" for number in range(1, 51)]
ROWS = [row | {"weight": 70} for row in make_patient_rows(IDS)]
CORRECTED_LABELS = dict.fromkeys(IDS[:10], "yes")


@pytest.fixture
def site(tmp_path):
    """A site that has joined a study of ROWS, and corrected the first ten."""
    site = OfflineSite(tmp_path, data_path=write_rows(tmp_path / "patients.csv", ROWS))
    with site.store.write() as session:
        policy.record_consent(session, "heart", site.spec)
    assert get_refusal(site) is None
    site.offer_grant(10)
    site.record_answers(dict.fromkeys(range(1, 11), "yes"))
    return site


def get_refusal(site, spec=None):
    """Return the reason for which the agent refuses the data, and assert that `check` agrees."""
    spec = spec or site.spec
    problems = check_site_data(site.site_directory, spec).problems
    if not problems:
        load_study_data(site.site_directory, site.store, spec)
        return None
    with pytest.raises(RefusalError) as refusal:
        load_study_data(site.site_directory, site.store, spec)
    assert problems == [f"the site would refuse the study: {refusal.value}"]
    return Refusal.Reason.Name(refusal.value.reason)


def make_follow_up(*features):
    return make_review_study("next", data=TABLE_DATA | {"features": features})


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (ROWS[:45], None),
        (ROWS[:44], "DATA_SHRANK"),
        (ROWS[1:], None),
        (ROWS[2:], "CORRECTIONS_UNMATCHED"),
        ([row | {"patient": int(row["patient"])} for row in ROWS], None),
        ([row | {"patient": f"N{row['patient']}"} for row in ROWS], "CORRECTIONS_UNMATCHED"),
        ([row | {"pressure": 16} for row in ROWS], "CORRECTIONS_UNMATCHED"),
        (ROWS[:20] + [row | {"disease": ""} for row in ROWS[20:]], "DATA_SHRANK"),
    ],
)
def test_loss_of_over_a_tenth_holds_until_file_is_back(site, rows, reason):
    write_rows(site.data_path, rows)
    assert get_refusal(site) == reason
    assert reason or len(site.get_reviewed_labels()) >= 9
    write_rows(site.data_path, ROWS)
    assert get_refusal(site) is None


def test_small_losses_add_up(site):
    for row_count, reason in ((47, None), (45, None), (43, "DATA_SHRANK")):
        write_rows(site.data_path, ROWS[:row_count])
        assert get_refusal(site) == reason


def test_acceptance_covers_only_the_change_that_was_shown(site):
    write_rows(site.data_path, ROWS[5:30])
    with pytest.raises(InvalidError, match="--yes"):
        site.run_command("accept")
    assert get_refusal(site) == "DATA_SHRANK"
    assert "from 50 rows to 25, and 5 of 10 corrections" in site.run_command("accept", "--yes")
    assert get_refusal(site) is None
    assert "nothing to accept" in site.run_command("accept", "heart")

    for rows, reason in (
        (ROWS[7:], "CORRECTIONS_UNMATCHED"),
        (ROWS, None),
        (ROWS[5:], "CORRECTIONS_UNMATCHED"),
    ):
        write_rows(site.data_path, rows)
        assert get_refusal(site) == reason


@pytest.mark.parametrize(
    "features", [["age"], ["pressure", "age"], ["age", "pressure", "weight"], ["weight"]]
)
@pytest.mark.parametrize("is_released_grant", [False, True])
def test_follow_up_study_reuses_corrections(site, features, is_released_grant):
    if is_released_grant:
        with site.store.write() as session:
            session.execute(delete(CaseFeatures))
    spec = make_follow_up(*features)

    assert site.get_reviewed_labels(spec=spec) == CORRECTED_LABELS
    assert get_refusal(site, spec) is None
    site.offer_grant(5, spec=spec)
    assert site.get_worklist("next-1") == IDS[10:15]


def test_follow_up_file_may_lack_a_column_but_not_change_a_shared_one(site):
    rows = [{key: row[key] for key in ("patient", "age", "disease")} for row in ROWS]
    rows[0]["age"] = 99
    write_rows(site.data_path, rows)

    assert list(site.get_reviewed_labels(spec=make_follow_up("age"))) == IDS[1:10]


def test_concurrent_follow_up_lists_no_open_case_and_its_answers_reach_first_study(site):
    site.offer_grant(5, stage=2)
    site.offer_grant(5, spec=make_follow_up("age"))
    site.record_answers({1: "yes"}, grant_name="next-1")

    assert site.get_worklist("next-1") == IDS[15:20]
    assert site.get_reviewed_labels() == CORRECTED_LABELS | {IDS[15]: "yes"}


def test_corrections_of_another_source_do_not_hold_a_study(site, tmp_path):
    other_path = write_rows(tmp_path / "other.csv", make_patient_rows(range(100, 150)))
    config_file = site.site_directory.config_file
    config_file.write_text(config_file.read_text().replace("# chest =", f"next = '{other_path}' #"))

    assert get_refusal(site, make_follow_up("age", "pressure")) is None


def test_offline_check_counts_training_rows_as_the_agent_does(site, tmp_path):
    (study_path := tmp_path / "study.toml").write_text(site.spec.to_toml())
    outcomes = set()
    for row_count in range(1, 9):
        write_rows(site.data_path, ROWS[:row_count])
        arguments = ["check", site.data_path, "--study", study_path, "--json"]
        result = CliRunner().invoke(app, [*map(str, arguments), "--home", str(tmp_path / "none")])
        data = StudyData(site.spec, site.site_directory.load_dataset(site.spec))
        is_refused = data.training_row_count < 5
        assert ("min_rows" in str(json.loads(result.stdout)["problems"])) == is_refused
        assert result.exit_code == is_refused
        outcomes.add(is_refused)
    assert outcomes == {False, True}
