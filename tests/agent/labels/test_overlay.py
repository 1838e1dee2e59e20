import json

import pytest

from fedmend.errors import InvalidError, NotFoundError
from tests.support.site_fixtures import (
    TABLE_DATA,
    OfflineSite,
    make_patient_rows,
    make_review_study,
    read_rows,
    write_rows,
)


@pytest.fixture
def site(tmp_path):
    site = OfflineSite(tmp_path, make_review_study(classes=["no", "yes", "unwell"]))
    site.offer_grant(5)
    site.record_answers({1: "yes", 2: "yes", 3: "no"})
    return site


def get_mismatches(site):
    return {
        row["id"]: row["why"] for row in json.loads(site.run_command("labels", "held", "--json"))
    }


def test_corrections_apply_after_rows_are_reordered(site):
    write_rows(site.data_path, [*make_patient_rows(["new"]), *make_patient_rows(site.ids)[::-1]])

    assert site.get_reviewed_labels() == {"001": "yes", "002": "yes", "003": "no"}
    assert get_mismatches(site) == {}


def test_correction_is_unapplied_while_data_does_not_match(site):
    original, rows = make_patient_rows(site.ids), make_patient_rows(site.ids)
    rows[0]["patient"], rows[9]["patient"] = "010", "001"
    rows[2]["disease"] = "unwell"
    del rows[1]
    write_rows(site.data_path, rows)

    assert (site.get_reviewed_labels(), site.get_labels().unapplied_count) == ({}, 3)
    assert get_mismatches(site) == {
        "001": "the sample's features have changed",
        "002": "the sample is not in the data",
        "003": "the source now gives another label",
    }
    write_rows(site.data_path, original)
    assert (len(site.get_reviewed_labels()), site.get_labels().unapplied_count) == (3, 0)


def test_correction_applies_after_source_adopts_its_label(site):
    write_rows(
        site.data_path, make_patient_rows(site.ids[:2], "yes") + make_patient_rows(site.ids)[2:]
    )
    site.record_answers({2: "unwell"})

    assert site.get_reviewed_labels() == {"001": "yes", "002": "unwell", "003": "no"}


def test_studies_share_corrections_only_with_same_label_column_and_classes(site):
    write_rows(site.data_path, [row | {"smoker": "no"} for row in make_patient_rows(site.ids)])
    same = make_review_study("same", ["Unwell", "Yes", "No"])
    other = make_review_study("other", site.spec.classes, TABLE_DATA | {"label": "smoker"})

    assert site.get_reviewed_labels(spec=same) == {"001": "Yes", "002": "Yes", "003": "No"}
    assert site.get_reviewed_labels(spec=other) == {}


def test_undoing_late_answer_restores_next_grants_answer(site):
    site.run_command("grants", "finish")
    site.offer_grant(2, stage=2)
    site.record_answers({1: "yes"}, grant_name="heart-2")
    site.record_answers({4: "unwell"})
    assert site.get_reviewed_labels()["004"] == "unwell"

    site.run_command("labels", "undo", "004")
    assert site.get_reviewed_labels()["004"] == "yes"


def test_history_records_reader_of_each_answer_and_undo(site):
    site.record_answers({1: "unwell"})
    site.run_command("labels", "undo", "001", "--reader", "Steward")
    site.run_command("labels", "undo", "--batch", 1, "--reader", "Steward")
    log = json.loads(site.run_command("labels", "--id", "001", "--json"))

    assert [(entry["old"], entry["new"], entry["reader"]) for entry in log] == [
        ("no", "yes", "Reader A"),
        ("yes", "unwell", "Reader A"),
        ("unwell", "yes", "Steward"),
        ("yes", None, "Steward"),
    ]
    assert (site.get_reviewed_labels(), site.describe_grant()["unread"]) == ({}, 5)
    with pytest.raises(NotFoundError, match="no such answer"):
        site.run_command("labels", "undo", "001")


def test_answer_list_includes_answers_that_changed_no_label(site):
    site.record_answers({4: None}, "Reader B")
    site.run_command("labels", "undo", "--batch", 2, "--reader", "Steward")
    (entry,) = json.loads(site.run_command("labels", "answers", "--id", "004", "--json"))

    assert (entry["answer"], entry["reader"]) == ("cannot tell", "Reader B")
    assert (entry["batch"], entry["undone_by"]) == (2, "Steward")
    assert len(site.run_command("labels", "answers").splitlines()) == 5


def test_label_export_applies_corrections(site, tmp_path):
    site.run_command("labels", "export", tmp_path / "all.csv")
    site.run_command("labels", "export", tmp_path / "changed.csv", "--changed")
    rows = read_rows(tmp_path / "all.csv")

    assert len(rows) == 30
    assert [list(row.values())[:5] for row in rows[1:4]] == [
        ["002", "yes", "no", "corrected", "Reader A"],
        ["003", "no", "no", "confirmed", "Reader A"],
        ["004", "no", "no", "unreviewed", ""],
    ]
    assert read_rows(tmp_path / "changed.csv") == rows[:2]


def test_option_before_subcommand_raises_invalid_error(site):
    with pytest.raises(InvalidError, match="after `undo`"):
        site.run_command("labels", "--home", "elsewhere", "undo", "001")


def test_corrections_apply_after_the_site_maps_its_names_and_units(site):
    site.data_path.write_text(site.data_path.read_text().replace("pressure", "kPa"))
    with site.site_directory.config_file.open("a") as file:
        file.write('[mapping.heart]\ncolumns.pressure = "kPa"\nunits.pressure = 7.5\n')

    assert site.site_directory.load_dataset(site.spec).features[0].tolist() == [20, 900]
    assert site.get_reviewed_labels() == {"001": "yes", "002": "yes", "003": "no"}
