"""A site's further columns and links, and the digits that a reader sees."""

import json

import numpy as np
import pytest

from fedmend.data.view_config import ViewConfig
from fedmend.errors import InvalidError
from fedmend_agent import SiteClient
from tests.support.pages import configure_review
from tests.support.review_sites import create_image_site
from tests.support.site_fixtures import OfflineSite, make_review_study, read_rows, write_rows


def read_worklist(site):
    with SiteClient(site.site_directory.path) as client:
        return client.read_worklist()


@pytest.fixture
def site(tmp_path):
    lines = [
        "Exported on Monday",
        "patient,age,pressure,disease,Case,note",
        "0,1,1,,skipped,has no label",
        "1,123456789,0.123456789,no,A&1,=1+1",
        "",
        "2,1e9,?,no,,second",
    ]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    site = OfflineSite(tmp_path, data_path=tmp_path / "rows.csv")
    site.offer_grant(2)
    return site


def test_export_has_exact_digits_further_columns_and_links(site, tmp_path):
    configure_review(site, columns=["NOTE", "Case", "age"], link="https://pacs/?q={Case}&p={id}")
    frame = read_worklist(site).drop(columns=["case", "answer", "reader", "grant"])

    assert frame.to_dict("list") == {
        "id": ["1", "2"],
        "age": ["123456789", "1e9"],
        "pressure": ["0.123456789", ""],
        "NOTE": ["=1+1", "second"],
        "Case (data)": ["A&1", ""],
        "age (data)": ["123456789", "1e9"],
        "link": ["https://pacs/?q=A%261&p=1", ""],
    }
    site.run_command("grants", "export", tmp_path / "worklist.csv")
    assert list(read_rows(tmp_path / "worklist.csv")[0])[3:-2] == list(frame.columns[1:])
    site.run_command("grants", "export", tmp_path / "tasks.json")
    task = json.loads((tmp_path / "tasks.json").read_text())[0]["data"]
    assert task["record"]["NOTE"] == "=1+1"
    assert 'href="https://pacs/?q=A%261&amp;p=1"' in task["link"]


def test_number_without_source_text_is_marked_as_rounded(tmp_path):
    np.savez(tmp_path / "data.npz", x=[[123456789, 16777215]], y=["no"])
    spec = make_review_study(data={"kind": "arrays", "shape": [2]})
    site = OfflineSite(tmp_path, spec, data_path=tmp_path / "data.npz")
    site.offer_grant(1)

    assert read_worklist(site).loc[0, ["x0", "x1"]].tolist() == ["≈123456790", "16777215"]


def test_images_take_columns_from_another_table_by_id(tmp_path):
    site = create_image_site(tmp_path)
    configure_review(site, columns=["age"])
    with pytest.raises(InvalidError, match="has no columns; set its `table`"):
        read_worklist(site)

    rows = [{"file": "healthy-2.png", "age": 71}, {"file": "other.png", "age": 5}]
    table = write_rows(tmp_path / "ages.csv", rows)
    configure_review(site, columns=["age"], table=str(table), id_column="file")
    frame = read_worklist(site)
    assert frame["age"].tolist() == ["", "71"]
    assert frame["image"][0].startswith(b"\x89PNG")

    write_rows(table, [*rows, rows[0] | {"age": 17}])
    with pytest.raises(InvalidError, match="row 4 repeats the id 'healthy-2"):
        read_worklist(site)
    write_rows(table, rows[1:])
    with pytest.raises(InvalidError, match="none of the worklist's ids"):
        read_worklist(site)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"columns": ["notes"]}, "`review.heart`: .* no column named 'notes'"),
        ({"columns": ["Disease"]}, "the label under review"),
        ({"link": "https://pacs/{disease}"}, "the label under review"),
        ({"columns": ["note"], "table": "absent.csv"}, "absent.csv: No such file"),
    ],
)
def test_invalid_review_table_raises_error_with_cause(site, keys, expected_message):
    configure_review(site, **keys)
    with pytest.raises(InvalidError, match=expected_message):
        read_worklist(site)


@pytest.mark.parametrize(
    "link", ["JavaScript:alert({id})", " javascript:{id}", "{id}", "https://pacs/", "https://p/{id"]
)
def test_link_needs_safe_scheme_and_placeholder(link):
    with pytest.raises(ValueError, match=r"must (start with|identify the case)"):
        ViewConfig(link=link)
