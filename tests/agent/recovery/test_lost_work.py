"""What `client_agent recover` rebuilds from a coordinator's record and from worklist files."""

import json
from dataclasses import replace

import pytest

from fedmend.errors import InvalidError
from fedmend.study.ledger import GrantState, Tally
from fedmend.v1.site_pb2 import RecoverSiteResponse, StudyNotice
from fedmend.wire.grants import encode_grant
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.recovery.plan import RecoveryPlan
from tests.support.site_fixtures import OfflineSite, make_review_study, read_rows, write_rows


def recover_site(site, grants, *paths, budget_spent=None):
    """Recover `site` from a record of its study with `grants`, and return the steps as text."""
    notice = StudyNotice(
        uid=site.spec.name,
        definition=site.spec.to_toml(),
        grants=map(encode_grant, grants),
        budget_spent=budget_spent,
    )
    plan = RecoveryPlan(site.store, "here", RecoverSiteResponse(studies=[notice]), paths)
    steps = "\n".join(plan.describe_steps())
    plan.apply_steps(site.site_directory, "Reader A")
    return steps


@pytest.fixture
def grant(tmp_path):
    """A grant of 10, of which 4 were answered before the rest was exported to worklist.csv."""
    lost_site = OfflineSite(tmp_path / "lost")
    grant = lost_site.offer_grant(10)
    lost_site.record_answers(dict.fromkeys(range(1, 5), "yes"))
    lost_site.run_command("grants", "export", tmp_path / "worklist.csv")
    return replace(grant, state=GrantState.ACCEPTED, reviewed=4)


def fill_worklist(path, answer_count, **cells):
    """Answer the first `answer_count` rows, and drop the ids' zeros as a spreadsheet does."""
    rows = [
        row | {"id": int(row["id"]), "answer": "yes" * (index < answer_count)} | cells
        for index, row in enumerate(read_rows(path))
    ]
    return write_rows(path, rows)


@pytest.mark.parametrize(
    ("answer_count", "state", "charged_count"), [(6, "completed", 10), (2, "accepted", 6)]
)
def test_file_adds_its_answers_to_those_charged(
    tmp_path, grant, answer_count, state, charged_count
):
    site = OfflineSite(tmp_path / "new")
    recover_site(site, [grant], fill_worklist(tmp_path / "worklist.csv", answer_count))

    report = site.reconcile_grant(grant)
    assert (report.state, report.reviewed, report.tally) == (state, charged_count, None)
    assert list(site.get_reviewed_labels()) == site.ids[4 : 4 + answer_count]
    site.run_command("grants", "import", fill_worklist(tmp_path / "worklist.csv", 6))
    assert list(site.get_reviewed_labels()) == site.ids[4:10]
    assert site.describe_grant()["state"] == "completed"


def test_grant_without_a_file_is_closed_and_a_later_file_still_corrects(tmp_path, grant):
    site = OfflineSite(tmp_path / "new")
    assert "4 answers are lost; the grant is closed" in recover_site(site, [grant])
    report = site.reconcile_grant(grant)
    assert (report.state, report.reviewed) == ("completed", 4)

    recover_site(site, [report], fill_worklist(tmp_path / "worklist.csv", 6))
    assert list(site.get_reviewed_labels()) == site.ids[4:10]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"id": "999"}, "no sample with the id"),
        ({"case": 11}, "1 to 10"),
        ({"grant": ""}, "`grant`"),
    ],
)
def test_invalid_file_is_refused_by_name(tmp_path, grant, cells, message):
    site = OfflineSite(tmp_path / "new")
    with pytest.raises(InvalidError, match=f"worklist.csv.*{message}"):
        recover_site(site, [grant], fill_worklist(tmp_path / "worklist.csv", 6, **cells))
    assert site.get_reviewed_labels() == {}


def test_ledger_counts_a_tally_after_the_last_reply_and_is_never_lowered(tmp_path, grant):
    site = OfflineSite(tmp_path / "new", spec := make_review_study(epsilon=8))
    grant = replace(grant, state=GrantState.COMPLETED, tally=Tally(1))
    expected = 0.4 + tallies.get_tally_cost(spec) / accounts.get_limit(spec)
    for budget_spent in (0.4, 0.1):
        recover_site(site, [grant], budget_spent=budget_spent)
        (account,) = json.loads(site.run_command("privacy", "--json"))["studies"]
        assert account["fraction_spent"] == pytest.approx(expected)
