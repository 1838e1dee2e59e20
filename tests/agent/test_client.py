"""SiteClient, against the commands that do the same."""

import pandas as pd
import pytest

from fedmend.errors import InvalidError
from fedmend_agent import SiteClient
from tests.support.review_sites import create_multilabel_site
from tests.support.site_fixtures import OfflineSite


@pytest.fixture
def site(tmp_path):
    return OfflineSite(tmp_path)


@pytest.fixture
def client(site):
    with SiteClient(str(site.site_directory.path)) as client:
        yield client


def test_filled_worklist_gives_labels_that_command_exports(site, client, tmp_path):
    site.site_directory.approve_study(site.spec)
    assert client.list_grants().query("open").empty
    assert set(client.get_labels()["status"]) == {"unreviewed"}

    site.offer_grant(4)
    worklist = client.read_worklist()
    assert list(worklist.columns) == ["case", "id", "answer", "age", "pressure", "reader", "grant"]
    worklist.loc[:2, "answer"] = ["yes", "no", "cannot tell"]
    assert client.submit_answers(worklist, dry_run=True).new == 3
    result = client.submit_answers(worklist.set_index("id")[["answer"]], reader="Reader A")
    assert (result.new, result.relabelled) == (3, 1)
    assert client.read_worklist()["id"].tolist() == ["004"]

    client.submit_answers({"004": "YES", "001": None})
    assert client.list_grants()["state"].tolist() == ["completed"]
    assert client.read_worklist("heart-1").empty
    assert client.get_labels(changed_only=True)["id"].tolist() == ["001", "004"]
    site.run_command("labels", "export", tmp_path / "labels.csv")
    exported = pd.read_csv(tmp_path / "labels.csv", dtype=str, keep_default_na=False)
    pd.testing.assert_frame_equal(client.get_labels(), exported)


def test_invalid_answers_raise_error_and_save_nothing(site, client):
    site.offer_grant(4)
    for answers, expected_message in [
        ({"001": "yes", "002": "maybe"}, "id '002': 'maybe' is not a class"),
        (pd.Series({"001": "yes", "030": "yes"}), "'030' is not on the worklist"),
        ({"001": ["yes", "no"]}, "one class, but 2 are chosen"),
        (pd.DataFrame({"id": ["001"], "label": ["yes"]}), "no column 'answer'"),
        (client.read_worklist(), "holds no answers"),
    ]:
        with pytest.raises(InvalidError, match=expected_message):
            client.submit_answers(answers)
    assert site.describe_grant()["unread"] == 4


def test_multilabel_answers_are_booleans_or_lists_of_labels(tmp_path):
    site = create_multilabel_site(tmp_path)
    with SiteClient(site.site_directory.path) as client:
        worklist = client.read_worklist().head(2)
        client.submit_answers(
            worklist.assign(**{"Effusion?": False, "Edema?": [True, False], "Nodule?": False})
        )
        client.submit_answers({3: ["Nodule", "Edema"], 4: []})
        labels = client.get_labels()

    expected = [[0, 1, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert labels[list(site.spec.classes)].to_numpy().tolist() == expected
    assert labels["source_Nodule"].isna().all()
