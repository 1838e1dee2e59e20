"""Multi-label answers in spreadsheets and in Label Studio."""

import json
from xml.etree import ElementTree

import openpyxl
import pytest

from fedmend.errors import InvalidError
from tests.support.review_sites import create_multilabel_site
from tests.support.site_fixtures import read_rows, write_rows

BOXES = ["Effusion?", "Edema?", "Nodule?"]
SOURCE_LABEL = [1, 0, -1]


@pytest.fixture
def site(tmp_path):
    return create_multilabel_site(tmp_path)


def import_cells(site, path, *cells):
    """Fill the first rows of an export with `cells`: (answer, *boxes). Return the result."""
    site.run_command("grants", "export", path, "--force")
    rows = read_rows(path)
    for row, row_cells in zip(rows, cells, strict=False):
        row.update(zip(["answer", *BOXES], row_cells, strict=True))
    return json.loads(site.run_command("grants", "import", write_rows(path, rows), "--json"))


def test_sheet_row_answers_all_labels_and_untouched_boxes_answer_nothing(site, tmp_path):
    cells = [("", "TRUE", "FALSE", "x"), ("", 0, 0, 0), ("?", "", "", ""), ("", *["FALSE"] * 3)]
    result = import_cells(site, tmp_path / "worklist.csv", *cells)

    assert (result["new"], result["charged"], result["relabelled"]) == (3, 3, 1)
    assert site.get_labels().labels.tolist() == [[1, 0, 1], [0, 0, 0], SOURCE_LABEL, SOURCE_LABEL]
    answers = json.loads(site.run_command("labels", "answers", "--json"))
    assert [entry["answer"] for entry in answers] == ["Effusion, Nodule", "none", "cannot tell"]
    site.run_command("labels", "export", tmp_path / "labels.csv", "--changed")
    first_row = read_rows(tmp_path / "labels.csv")[0]
    assert (first_row["Nodule"], first_row["source_Nodule"]) == ("1", "")


def test_invalid_boxes_reject_file_and_are_listed(site, tmp_path):
    path = tmp_path / "worklist.csv"
    cells = [("", "x", "", ""), ("none", "x", "", ""), ("", "maybe", "", ""), ("", 0, "", "")]
    with pytest.raises(InvalidError, match=r"(?s)row 3.*excludes.*row 4.*'maybe'.*row 5.*partly"):
        import_cells(site, path, *cells)
    write_rows(path, [{"case": 1, "answer": "", "Effusion?": "x", "Edema?": ""}])
    with pytest.raises(InvalidError, match=r"lacks 'Nodule\?'"):
        site.run_command("grants", "import", path)
    for label in ("Effusion", '{"Effusion":2}', '{"Other":1}', "[1]"):
        with pytest.raises(InvalidError, match="is not a class"):
            site.record_answers({1: label})
    assert site.describe_grant()["unread"] == 4


def test_workbook_has_check_box_for_each_label(site, tmp_path):
    site.run_command("grants", "export", path := tmp_path / "worklist.xlsx")
    workbook = openpyxl.load_workbook(path)
    sheet = workbook["Sheet1"]
    assert [[cell.value for cell in row] for row in sheet["D1:F2"]] == [BOXES, ["☐"] * 3]

    sheet["E2"], sheet["C3"] = "☑", "none"
    workbook.save(path)
    site.run_command("grants", "import", path)
    assert site.get_labels().labels.tolist() == [[0, 1, 0], [0, 0, 0], SOURCE_LABEL, SOURCE_LABEL]


def test_label_studio_allows_several_choices(site, tmp_path):
    site.run_command("grants", "export", path := tmp_path / "tasks.json")
    control = ElementTree.parse(tmp_path / "tasks.xml").find("Choices")
    assert control.get("choice") == "multiple"
    assert [choice.get("value") for choice in control] == [
        *site.spec.classes,
        "none",
        "cannot tell",
    ]

    choices = [{"choices": ["Nodule", "Edema"]}, "Edema", "none", "cannot tell"]
    tasks = zip(json.loads(path.read_text()), choices, strict=True)
    path.write_text(json.dumps([task["data"] | {"choice": choice} for task, choice in tasks]))
    site.run_command("grants", "import", path)
    assert site.get_labels().labels.tolist() == [[0, 1, 1], [0, 1, 0], [0, 0, 0], SOURCE_LABEL]
