"""Label Studio round trips. The test exports have the fields that version 1.23 writes."""

import json
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend_agent.site_directory import SiteDirectory
from tests.support.review_sites import create_image_site
from tests.support.site_fixtures import OfflineSite, make_review_study


@pytest.fixture
def site(tmp_path):
    site = OfflineSite(tmp_path, make_review_study(classes=["no", "a & <b>"]))
    site.offer_grant(4)
    return site


@pytest.fixture
def tasks_path(tmp_path):
    return tmp_path / "my tasks+1.json"


def export_tasks(site, tasks_path):
    site.run_command("grants", "export", tasks_path)
    return json.loads(tasks_path.read_text())


def make_annotation(label, user=1, day=1, control="choice", **overrides):
    result = [{"from_name": control, "type": "choices", "value": {"choices": [label]}}]
    updated = f"2026-01-{day:02}T10:00:00.000000Z"
    return {"completed_by": user, "result": result, "updated_at": updated} | overrides


def add_annotations(tasks, *annotations):
    return [
        task | {"annotations": task_annotations}
        for task, task_annotations in zip(tasks, annotations, strict=False)
    ]


def import_tasks(site, tasks_path, content):
    tasks_path.write_text(json.dumps(content))
    return json.loads(site.run_command("grants", "import", tasks_path, "--json"))


def test_exported_tasks_contain_record_and_no_label(site, tasks_path):
    task = export_tasks(site, tasks_path)[0]
    interface = ElementTree.parse(tasks_path.with_suffix(".xml"))

    assert list(task) == ["data"]
    assert list(task["data"]) == ["case", "sample_id", "grant_id", "record"]
    assert task["data"]["record"] == {"age": "20", "pressure": "120"}
    choices = [choice.get("value") for choice in interface.iter("Choice")]
    assert choices == ["no", "a & <b>", "cannot tell"]
    assert tasks_path.stat().st_mode & 0o777 == 0o600


def test_image_path_is_relative_to_tasks_directory(tmp_path, tasks_path):
    np.savez(tmp_path / "data.npz", x=np.eye(8)[None], y=["no"])
    spec = make_review_study(data={"kind": "arrays", "shape": [8, 8]})
    site = OfflineSite(tmp_path, spec, data_path=tmp_path / "data.npz")
    site.offer_grant(1)
    (task,) = export_tasks(site, tasks_path)
    (path,) = parse_qs(urlsplit(task["data"]["image"]).query)["d"]

    assert (tmp_path / path).read_bytes().startswith(b"\x89PNG")


def test_skips_drafts_and_predictions_are_not_imported(site, tasks_path):
    skipped = make_annotation("no", was_cancelled=True)
    tasks = add_annotations(
        export_tasks(site, tasks_path), [make_annotation("a & <b>")], [skipped], [{"result": None}]
    )
    tasks[2] |= {"drafts": [make_annotation("no")], "predictions": [make_annotation("no")]}

    assert import_tasks(site, tasks_path, tasks)["new"] == 1
    assert site.get_reviewed_labels() == {"001": "a & <b>"}


def test_latest_annotation_counts_and_ground_truth_decides(site, tasks_path):
    revised = [make_annotation("no", day=2), make_annotation("a & <b>", day=1)]
    split = [make_annotation("no"), make_annotation("a & <b>", user={"id": 2})]
    decided = [*split, make_annotation("a & <b>", user=3, ground_truth=True)]
    tasks = add_annotations(export_tasks(site, tasks_path), revised, split, decided)

    assert import_tasks(site, tasks_path, tasks)["disputed"]
    assert site.get_reviewed_labels() == {"001": "no", "003": "a & <b>"}


def test_json_and_json_min_import_identical_answers(site, tasks_path):
    tasks = export_tasks(site, tasks_path)
    import_tasks(site, tasks_path, add_annotations(tasks, [make_annotation("no")]))
    json_min_tasks = [
        tasks[0]["data"] | {"id": 41, "choice": "no", "annotator": 1},
        tasks[1]["data"] | {"id": 42, "choice": "cannot tell", "annotator": 1},
        tasks[2]["data"] | {"id": 43, "annotator": ""},
    ]
    result = import_tasks(site, tasks_path, json_min_tasks)

    assert (result["new"], result["repeated"], result["charged"]) == (1, 1, 2)


def test_task_of_another_grant_rejects_file(site, tasks_path):
    tasks = add_annotations(
        export_tasks(site, tasks_path), [make_annotation("no")], [make_annotation("no")]
    )
    tasks[1]["data"]["grant_id"] = "heart-2~00"

    with pytest.raises(InvalidError, match="task 2: belongs to grant"):
        import_tasks(site, tasks_path, tasks)
    assert site.get_reviewed_labels() == {}


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda tasks: tasks, "holds no answers"),
        (lambda tasks: tasks[0], "not Label Studio's JSON export"),
        (lambda tasks: [{"data": {"text": "another project"}}], "0.data.sample_id"),
        (
            lambda tasks: add_annotations(tasks, [make_annotation("no", control="x")]),
            "must keep the name",
        ),
    ],
)
def test_invalid_export_raises_error_with_cause(site, tasks_path, transform, expected_message):
    with pytest.raises(InvalidError, match=expected_message):
        import_tasks(site, tasks_path, transform(export_tasks(site, tasks_path)))


@pytest.mark.parametrize("second_annotator", [1, 2])
def test_json_min_with_different_annotations_asks_for_json(site, tasks_path, second_annotator):
    data = export_tasks(site, tasks_path)[0]["data"]
    rows = [
        data | {"choice": "no", "annotator": 1},
        data | {"choice": "a & <b>", "annotator": second_annotator},
    ]
    with pytest.raises(InvalidError, match=r"case 1 .* omits which is the ground truth"):
        import_tasks(site, tasks_path, rows)
    assert site.describe_grant()["unread"] == 4


def test_volume_is_exported_as_list_of_slices(tmp_path, tasks_path, monkeypatch):
    site = create_image_site(tmp_path)
    slices = [b"first", b"second"]
    dataset = replace(site.site_directory.load_dataset(site.spec), render_row=lambda _: slices)
    monkeypatch.setattr(SiteDirectory, "load_dataset", lambda *_: dataset)
    urls = export_tasks(site, tasks_path)[0]["data"]["slices"]

    paths = [tmp_path / parse_qs(urlsplit(url).query)["d"][0] for url in urls]
    assert [path.read_bytes() for path in paths] == slices
    assert (
        ElementTree.parse(tasks_path.with_suffix(".xml")).find("Image[@valueList='$slices']")
        is not None
    )
