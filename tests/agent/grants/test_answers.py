import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend_agent.grants.answers import (
    ReviewAnswer,
    resolve_case,
    undo_answers,
    validate_reader_name,
)
from fedmend_agent.labels import overlay
from fedmend_agent.store.tables import Case
from tests.support.site_fixtures import OfflineSite


@pytest.fixture
def site(tmp_path):
    site = OfflineSite(tmp_path)
    site.offer_grant(3)
    return site


@pytest.mark.parametrize(
    ("answers", "required_readers", "expected"),
    [
        ([], 1, ("unread", None)),
        ([("a", "no"), ("A", "yes")], 1, ("settled", "yes")),
        ([("a", None)], 1, ("settled", None)),
        ([("a", None), ("b", "yes")], 1, ("settled", "yes")),
        ([("a", "no"), ("b", "yes")], 1, ("disputed", None)),
        ([("a", "no"), ("A", "no")], 2, ("waiting", None)),
        ([("a", "no"), ("b", "no")], 2, ("settled", "no")),
        ([("a", None), ("b", None)], 2, ("settled", None)),
        ([("a", None), ("b", "no")], 2, ("disputed", None)),
        ([("a", "no"), ("b", "yes"), ("c", "no")], 2, ("disputed", None)),
        ([("a", "no"), ("c", "yes", True), ("b", "no")], 2, ("settled", "yes")),
    ],
)
def test_resolve_case_returns_status_and_label(answers, required_readers, expected):
    assert (
        resolve_case([ReviewAnswer(1, *answer) for answer in answers], required_readers) == expected
    )


def test_label_changes_only_when_both_required_readers_agree(site):
    site.run_command("grants", "readers", 2)
    site.record_answers({1: "yes", 2: "yes", 3: "no"})
    assert (
        site.get_reviewed_labels(),
        site.describe_grant()["waiting"],
        site.describe_grant()["charged"],
    ) == ({}, 3, 0)

    assert site.record_answers({1: "yes", 2: "no", 3: "no"}, "Reader B").disputed == 1
    assert (site.get_reviewed_labels(), site.describe_grant()["state"]) == (
        {"001": "yes", "003": "no"},
        "accepted",
    )

    site.record_answers({2: "yes"}, "Reader C", decides=True)
    assert site.get_reviewed_labels()["002"] == "yes"
    assert (site.describe_grant()["state"], site.describe_grant()["charged"]) == ("completed", 3)


def test_lowering_required_readers_applies_existing_answers(site):
    site.run_command("grants", "readers", 2)
    site.record_answers({1: "yes"})
    site.run_command("grants", "readers", 1)

    assert site.get_reviewed_labels() == {"001": "yes"}


@pytest.mark.parametrize(
    ("labels", "reader", "expected_message"),
    [
        ({1: "yes", 4: "yes"}, "a", "cases 1 to 3, not 4"),
        ({1: "yes", 2: "maybe"}, "a", "'maybe' is not a class"),
        ({1: "yes"}, " ", "needs a name"),
        ({1: "yes"}, "\x1b[2J", "needs a name"),
    ],
)
def test_invalid_answer_rejects_whole_batch(site, labels, reader, expected_message):
    with pytest.raises(InvalidError, match=expected_message):
        site.record_answers(labels, reader)
    assert site.describe_grant()["unread"] == 3


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["no", "yes", None, "undo"]))))
def test_labels_at_every_version_match_answer_stack_model(tmp_path_factory, steps):
    site = OfflineSite(tmp_path_factory.mktemp("site"))
    site.offer_grant(4)
    stacks = {1: [], 2: [], 3: []}
    labels_by_version = {}
    for number, step in steps:
        stack = stacks[number]
        if step != "undo":
            site.record_answers({number: step})
            stack += [step] if stack[-1:] != [step] else []
        elif stack:
            undo_answers(site.store, "Reader A", Case.number == number, last_only=True)
            stack.pop()
        else:
            with pytest.raises(NotFoundError):
                undo_answers(site.store, "Reader A", Case.number == number, last_only=True)
        expected = {
            f"{case:03}": labels[-1] for case, labels in stacks.items() if labels and labels[-1]
        }
        assert (
            labels_by_version.setdefault(overlay.get_latest_version(site.store), expected)
            == expected
        )
        assert site.describe_grant()["charged"] == sum(map(bool, stacks.values()))

    assert {
        version: site.get_reviewed_labels(version) for version in labels_by_version
    } == labels_by_version


def test_decision_can_be_revised_only_by_its_author(site):
    site.record_answers({1: "yes"}, decides=True)
    with pytest.raises(ConflictError, match="Reader A has already decided case 1 as 'yes'"):
        site.record_answers({1: "no", 2: "no"}, "Reader B", decides=True)
    assert site.get_reviewed_labels() == {"001": "yes"}

    assert site.record_answers({1: "yes"}, "Reader B", decides=True).repeated == 1
    assert site.record_answers({1: "no"}, "reader a", decides=True).revised == 1


def test_reader_name_keeps_joiners_and_drops_pasted_marks():
    assert validate_reader_name("\u200fعلی\u200cرضا\u200b ") == "علی\u200cرضا"
    for name in ("\u200c", "a\u202eb"):
        with pytest.raises(InvalidError, match="needs a name"):
            validate_reader_name(name)
