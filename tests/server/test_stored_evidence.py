"""Sketches are in no stored situation and no backup, and decisions can still be replayed."""

import re
import zipfile

import numpy as np
import pytest

from fedmend.errors import ConflictError
from fedmend.selection import SELECTORS, inconsistency
from fedmend.selection.base import Selector
from fedmend.selection.whole_sites import highest_first
from fedmend.study.tasks import Phase
from fedmend_server import backups
from fedmend_server.store.situations import RAW_SKETCHES_KEY, decode_situation, encode_situation
from fedmend_server.studies import executor
from tests.support.polling import wait_until
from tests.support.situations import make_situation

SKETCHES_KEY = re.compile(rb'"(evidence\.)?sketches"')
"""Matches the header of a file with sketches: a state's "probe" group, or a situation."""
SKETCH_SELECTORS = [name for name, selector in SELECTORS.items() if "sketches" in selector.needs]


class LargestSketch(Selector):
    needs = ("sketches",)

    def select(self, situation):
        return highest_first(situation, "size", situation.evidence["sketches"].max((1, 2)))


def has_stored_sketches(harness):
    paths = harness.state_dir.glob("arrays/*/*")
    try:
        return any(SKETCHES_KEY.search(path.read_bytes()) for path in paths)
    except FileNotFoundError:  # A file was pruned during the search.
        return True


def back_up(harness, path):
    """Return the studies whose sketches `create_backup` reports, and whether it stored any."""
    study_names = backups.create_backup(path, harness.state_dir, harness.settings.get("database"))
    with zipfile.ZipFile(path) as archive:
        return study_names, any(map(SKETCHES_KEY.search, map(archive.read, archive.namelist())))


@pytest.mark.parametrize("epsilon", [8, np.inf])
@pytest.mark.parametrize("selector", SKETCH_SELECTORS)
def test_decision_replays_without_stored_sketches(sqlite_harness, selector, epsilon):
    harness = sqlite_harness
    harness.run_until_first_grants("abc", selector=selector, privacy={"epsilon": epsilon})
    wait_until(lambda: not has_stored_sketches(harness))
    decision = harness.operator.decision("study")
    assert any(verdict.reviews for verdict in decision.verdicts)
    assert harness.operator.decision("study", replay=True) == decision
    assert not harness.operator.status().warnings


@pytest.mark.parametrize("noise_std", [0, 0.3])
@pytest.mark.parametrize("name", ["gpaec", "mean-distance", "median-distance"])
def test_summary_gives_the_selection_of_the_sketches(monkeypatch, name, noise_std):
    monkeypatch.setattr(inconsistency, "MAX_GROUP_SIZE", 4)
    rng, site_count = np.random.default_rng(0), 45
    evidence = {"sketches": rng.normal(size=(site_count, 3, 20)), "loss": rng.random(site_count)}
    noise_stds = {"sketches": np.full(site_count, noise_std)}
    situation = make_situation([10] * site_count, 200, evidence, noise_stds=noise_stds)
    selector = SELECTORS[name](SELECTORS[name].Options())
    stored = decode_situation(encode_situation(situation, selector))
    assert "sketches" not in stored.evidence
    assert selector.select(stored) == selector.select(situation)


def test_backup_during_training_omits_the_stages_sketches(sqlite_harness, tmp_path):
    site, _ = sqlite_harness.connect_sites("ab")
    site.hold_task(Phase.TRAIN)
    sqlite_harness.create_study(selector="gpaec")
    site.wait_for_held_task()
    assert has_stored_sketches(sqlite_harness)
    assert back_up(sqlite_harness, tmp_path / "backup.zip") == ([], False)


def test_selector_without_a_summary_cannot_be_replayed(sqlite_harness, monkeypatch):
    monkeypatch.setitem(SELECTORS, "largest", LargestSketch)
    sqlite_harness.run_until_first_grants(selector="largest")
    wait_until(lambda: not has_stored_sketches(sqlite_harness))
    with pytest.raises(ConflictError, match=r"'largest' needs sketches.*summarize_sketches"):
        sqlite_harness.operator.decision("study", replay=True)


def test_purge_keeps_the_replay_of_a_finished_study_and_survives_a_restart(
    harness, monkeypatch, tmp_path
):
    def encode_as_version_1(situation, _):
        arrays = encode_situation(situation, None)
        return arrays | {RAW_SKETCHES_KEY: situation.evidence["sketches"]}

    monkeypatch.setattr(executor, "encode_situation", encode_as_version_1)
    harness.run_until_first_grants("abc", selector="gpaec")
    decision = harness.operator.decision("study")
    harness.operator.cancel("study")
    harness.restart()
    assert "purge-evidence" in harness.operator.status().warnings[0]
    assert back_up(harness, tmp_path / "before.zip") == (["study"], True)

    assert harness.operator.purge_evidence() == 1
    assert not has_stored_sketches(harness)
    assert back_up(harness, tmp_path / "after.zip") == ([], False)
    harness.restart()
    assert not harness.operator.status().warnings
    assert harness.operator.decision("study", replay=True) == decision
    assert harness.list_audit_actions().count("evidence.purge") == 1
