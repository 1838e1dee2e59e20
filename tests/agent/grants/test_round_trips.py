import json

import numpy as np
import openpyxl
import pytest
from PIL import Image

from fedmend.errors import ConflictError, InvalidError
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
    site = OfflineSite(tmp_path)
    site.offer_grant(4)
    return site


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "worklist.csv"


def export_rows(site, sheet, *options):
    site.run_command("grants", "export", sheet, "--force", *options)
    return read_rows(sheet)


def fill_answers(rows, *answers):
    return [row | {"answer": answer} for row, answer in zip(rows, answers, strict=False)]


def import_rows(site, sheet, rows, *options):
    return json.loads(
        site.run_command("grants", "import", write_rows(sheet, rows), "--json", *options)
    )


def test_partial_imports_complete_grant(site, sheet):
    source = site.data_path.read_bytes()
    rows = export_rows(site, sheet)
    assert list(rows[0]) == ["case", "id", "answer", "age", "pressure", "reader", "grant"]

    first = import_rows(site, sheet, fill_answers(rows, " YES ", "", "Cannot tell", ""))
    assert (first["new"], first["relabelled"], first["state"]) == (2, 1, "accepted")
    assert [row["id"] for row in export_rows(site, sheet)] == ["002", "004"]

    second = import_rows(site, sheet, fill_answers(rows, "yes", "no", "?", "yes")[::-1])
    assert (second["new"], second["repeated"], second["state"]) == (2, 2, "completed")
    assert site.get_reviewed_labels() == {"001": "yes", "002": "no", "004": "yes"}
    assert site.data_path.read_bytes() == source


def test_import_is_idempotent_and_revised_answer_is_charged_once(site, sheet):
    rows = export_rows(site, sheet)
    import_rows(site, sheet, fill_answers(rows, "yes", "yes"))
    history = site.run_command("labels")

    assert import_rows(site, sheet, fill_answers(rows, "yes", "yes"))["batch"] is None
    assert site.run_command("labels") == history
    result = import_rows(site, sheet, fill_answers(rows, "yes", "no"))
    assert (result["revised"], result["charged"], site.get_reviewed_labels()["002"]) == (1, 2, "no")


def test_dry_run_returns_import_result_and_saves_nothing(site, sheet):
    rows = fill_answers(export_rows(site, sheet), "yes", "no", "no", "no")
    dry_run_result = import_rows(site, sheet, rows, "--dry-run")

    assert (site.get_reviewed_labels(), site.describe_grant()["state"]) == ({}, "offered")
    assert dry_run_result | {"dry_run": False} == import_rows(site, sheet, rows)


def test_export_includes_labels_only_with_show_labels(site, sheet):
    assert not {"no", "yes"} & set(export_rows(site, sheet)[0].values())
    hints = export_rows(site, sheet, "--show-labels")[0]["so far"]
    assert hints == "current label: no; model's guess: yes"


@pytest.mark.parametrize(
    ("sample", "saved_as", "dropped_column"),
    [
        ("007", "7", None),
        ("007", "7.0", "case"),
        ("007", "", None),
        ("1234567890123", "1,23457E+12", None),
        ("12345678901234567", "12345678901234500", None),
    ],
)
def test_id_reformatted_by_spreadsheet_matches_its_case(
    tmp_path, sheet, sample, saved_as, dropped_column
):
    site = OfflineSite(tmp_path, ids=[sample, "x"])
    site.offer_grant(2)
    row = export_rows(site, sheet)[0] | {"id": saved_as, "answer": "yes"}
    row.pop(dropped_column, None)
    import_rows(site, sheet, [row])

    assert site.get_reviewed_labels() == {sample: "yes"}


def test_ambiguous_id_without_leading_zeros_is_rejected(tmp_path, sheet):
    site = OfflineSite(tmp_path, ids=["007", "7", "008", "8"])
    site.offer_grant(3)

    for sample in ("7", "8"):
        with pytest.raises(InvalidError, match="may stand for '00"):
            import_rows(site, sheet, [{"id": sample, "answer": "yes"}])
    import_rows(site, sheet, [{"id": "007", "answer": "yes"}])
    assert site.get_reviewed_labels() == {"007": "yes"}


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"answer": "maybe"}, "row 3: 'maybe' is not a class; the answers are no, yes, cannot"),
        ({"grant": "heart-2~00"}, "row 3: belongs to grant 'heart-2~00'"),
        ({"id": "003"}, "row 3: case 2 is '002', not '003'"),
        ({"case": "9"}, "row 3: heart-1 has no case '9'"),
        ({"case": "", "id": "020"}, "row 3: '020' is not on the worklist"),
        ({"case": "", "id": ""}, "row 3: has an answer, but neither"),
        ({"case": "1", "id": "001"}, "row 3: case 1 has another answer"),
    ],
)
def test_one_invalid_row_rejects_file(site, sheet, change, expected_message):
    valid_row, invalid_row = fill_answers(export_rows(site, sheet), "yes", "no")

    with pytest.raises(InvalidError, match=expected_message):
        import_rows(site, sheet, [valid_row, invalid_row | change])
    assert site.describe_grant()["unread"] == 4


def test_worklist_of_another_site_with_same_ids_is_rejected(site, sheet, tmp_path):
    other = OfflineSite(tmp_path / "other")
    other.offer_grant(4)

    with pytest.raises(InvalidError, match="not a grant of this site"):
        import_rows(site, sheet, fill_answers(export_rows(other, sheet), "yes"))


def test_late_file_is_imported_into_its_closed_grant(site, sheet):
    rows = export_rows(site, sheet)
    site.run_command("grants", "finish")
    site.offer_grant(4, stage=2)
    late = import_rows(site, sheet, fill_answers(rows, "yes"))

    assert (late["grant"], late["late"], late["charged"]) == ("heart-1", True, 0)
    assert site.describe_grant("heart-2")["charged"] == 0


def test_disputed_case_is_exported_and_settled_with_decide(site, sheet):
    rows = export_rows(site, sheet)
    import_rows(site, sheet, fill_answers(rows, "yes", "yes"), "--reader", "A")
    import_rows(site, sheet, [row | {"reader": "B"} for row in fill_answers(rows, "yes", "no")])
    assert site.get_reviewed_labels() == {"001": "yes"}

    (disputed,) = export_rows(site, sheet, "--decide")
    assert disputed["so far"] == "A: yes; B: no"
    import_rows(site, sheet, fill_answers([disputed], "no"), "--decide")
    assert site.get_reviewed_labels() == {"001": "yes", "002": "no"}


def test_import_for_two_readers_requires_reader_name(site, sheet):
    site.run_command("grants", "readers", 2)
    rows = fill_answers(export_rows(site, sheet), "yes")

    with pytest.raises(InvalidError, match="needs 2 readers, so say who filled"):
        import_rows(site, sheet, rows)
    import_rows(site, sheet, rows, "--reader", "A")
    import_rows(site, sheet, [rows[0] | {"reader": "B"}])
    assert site.get_reviewed_labels() == {"001": "yes"}


def test_reader_names_equal_after_normalization_are_one_reader(site, sheet):
    site.run_command("grants", "readers", 2)
    rows = fill_answers(export_rows(site, sheet), "yes")
    import_rows(site, sheet, rows, "--reader", "Reader \u00c9")

    assert import_rows(site, sheet, rows, "--reader", " reader  e\u0301")["repeated"] == 1


def test_sheet_with_title_semicolons_and_blank_rows_is_imported(site, sheet):
    code = export_rows(site, sheet)[0]["grant"]
    lines = [
        "Worklist;;;",
        "",
        "Grant;Answer ;CASE;Id",
        f"{code};Yes;2,0;2",
        ";;;",
        f"{code};?;3;3",
    ]
    sheet.write_text("\r\n".join(lines), encoding="utf-8-sig")
    site.run_command("grants", "import", sheet)

    assert (site.get_reviewed_labels(), site.describe_grant()["charged"]) == ({"002": "yes"}, 2)


def test_file_without_answers_is_rejected(site, sheet):
    with pytest.raises(InvalidError, match="holds no answers"):
        import_rows(site, sheet, export_rows(site, sheet))


def test_export_over_existing_file_or_source_data_raises_conflict_error(site, sheet):
    export_rows(site, sheet)

    with pytest.raises(ConflictError, match="may hold work"):
        site.run_command("grants", "export", sheet)
    sheet.with_suffix(".xml").touch()
    with pytest.raises(ConflictError, match=r"worklist\.xml exists"):
        site.run_command("grants", "export", sheet.with_suffix(".json"))
    with pytest.raises(ConflictError, match="never written"):
        site.run_command("grants", "export", site.data_path, "--force")


def test_export_omits_case_whose_features_changed(site, sheet):
    rows = make_patient_rows(site.ids)
    rows[1]["pressure"] = 200
    write_rows(site.data_path, rows)

    assert "Left out 1" in site.run_command("grants", "export", sheet)
    assert [row["id"] for row in read_rows(sheet)] == ["001", "003", "004"]


def test_formula_like_cells_are_escaped_and_round_trip(tmp_path, sheet):
    site = OfflineSite(
        tmp_path, make_review_study(classes=["-", "+ve", "01"]), ["=1+1", "@SUM(A1)", "-2+3"]
    )
    site.offer_grant(3)
    rows = export_rows(site, sheet, "--show-labels")
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))]

    site.run_command("grants", "export", tmp_path / "list.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "list.xlsx")
    assert "f" not in {cell.data_type for row in workbook.active.iter_rows() for cell in row}
    workbook.active["C2"], workbook.active["C3"] = "+ve", 1
    workbook.save(tmp_path / "list.xlsx")
    site.run_command("grants", "import", tmp_path / "list.xlsx")
    import_rows(site, sheet, fill_answers(rows, "", "", "-"))

    assert site.get_reviewed_labels() == {"=1+1": "+ve", "@SUM(A1)": "01", "-2+3": "-"}


def test_feature_named_like_worklist_column_round_trips(tmp_path, sheet):
    rows = [{"patient": "a", "Answer": 1, "case": 9, "disease": "no"}]
    spec = make_review_study(data=TABLE_DATA | {"features": ["Answer", "case"]})
    site = OfflineSite(tmp_path, spec, data_path=write_rows(tmp_path / "data.csv", rows))
    site.offer_grant(1)
    import_rows(site, sheet, fill_answers(export_rows(site, sheet), "yes"))

    assert site.get_reviewed_labels() == {"a": "yes"}


def test_images_are_exported_next_to_sheet(tmp_path, sheet):
    np.savez(tmp_path / "data.npz", x=np.eye(8)[None], y=["no"])
    spec = make_review_study(data={"kind": "arrays", "shape": [8, 8]})
    site = OfflineSite(tmp_path, spec, data_path=tmp_path / "data.npz")
    site.offer_grant(1)
    (row,) = export_rows(site, sheet)

    with Image.open(tmp_path / row["image"]) as image:
        np.testing.assert_array_equal(image, 255 * np.eye(8))
