"""Data in format version 1, as written by commit 784ad75, stays readable and usable.

`make_v1.py` describes the fixtures. These tests assert stored facts and completion, never the
results of new training. A failure calls for a migration, not for new fixtures.
"""

import base64
import copy
import html
import json
import tarfile
import tomllib
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from fedmend.client import Operator
from fedmend.errors import ConflictError
from fedmend.v1.operator_pb2 import Member
from tests.released.harness import (
    INVITED_SITE,
    READER,
    REVIEW_STUDY,
    SITES,
    STUDIES,
    TRAINING_STUDY,
    export_labels,
    get_state_name,
    read_coordinator_facts,
    read_csv,
    read_site_facts,
    run_agent_command,
    run_command,
    start_agent,
    start_coordinator,
    wait_until,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"
INVITATION_PREFIX = "fedmend1-"
STORED_STAGE = 2


@pytest.fixture
def expected():
    return json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def expected_after_restore(expected):
    """A restore pauses every study, restarts a stage that was training, and ends invitations."""
    for site in expected["coordinator"]["sites"]:
        if site["name"] == INVITED_SITE:
            site["state"] = "EXPIRED"
            del site["expire_time"]
    studies = expected["coordinator"]["studies"]
    studies[REVIEW_STUDY].update(state="PAUSED")
    for member in studies[REVIEW_STUDY]["members"]:
        if member["site"] == INVITED_SITE:
            member["note"] = "expired"
    studies[TRAINING_STUDY].update(state="PAUSED", phase="DESCRIBE", round=0)
    return expected


@pytest.fixture
def root(tmp_path):
    """The directory that holds the extracted deployment."""
    with tarfile.open(FIXTURE_DIRECTORY / "deployment.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def assert_contains(actual, expected, path):
    """Asserts equality, except that a dict in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has a different length"
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path} differs"


def set_address(json_path, address):
    """Replaces the address in an access file or identity.json: each run has a different port."""
    json_path.write_text(json.dumps(json.loads(json_path.read_text()) | {"addresses": [address]}))


def read_invitation(path, address):
    """Returns the stored invitation in its version 1 encoding, with `address` as its address."""
    encoded = path.read_text().removeprefix(INVITATION_PREFIX)
    _, authorities, token = json.loads(zlib.decompress(base64.urlsafe_b64decode(encoded + "==")))
    compressed = zlib.compress(json.dumps([[address], authorities, token]).encode())
    return INVITATION_PREFIX + base64.urlsafe_b64encode(compressed).decode().rstrip("=")


def assert_stored_facts(operator, expected):
    actual = read_coordinator_facts(operator)
    del actual["audit"][len(expected["audit"]) :]  # A restore appends events.
    expected = copy.deepcopy(expected)
    for facts in (actual, expected):
        for study in facts["studies"].values():
            study["definition"] = tomllib.loads(study["definition"])
    assert_contains(actual, expected, "coordinator")

    status = operator.status()
    assert [study.name for study in status.studies] == list(STUDIES)
    assert all("no noise" in study.privacy.description for study in status.studies)
    assert not any(study.privacy.HasField("epsilon") for study in status.studies)


def list_sketch_files(state_directory):
    """Returns the situation files that hold sketches."""
    paths = state_directory.glob("arrays/*/*")
    return [path for path in paths if b"evidence.sketches" in path.read_bytes()]


def assert_purge_deletes_sketches(operator, state_directory):
    (warning,) = operator.status().warnings
    assert REVIEW_STUDY in warning
    assert "fedmend study purge-evidence" in warning
    assert len(list_sketch_files(state_directory)) == STORED_STAGE
    output = run_command("fedmend", "study", "purge-evidence", "--access", state_directory)
    assert f"Deleted the sketches of {STORED_STAGE} stages" in output
    assert not list_sketch_files(state_directory)
    assert not operator.status().warnings
    assert operator.purge_evidence() == 0


def assert_studies_wait_for_policy(operator):
    """Until the sites allow it, each study without noise names them and the line to add."""

    def list_refusing_sites(name):
        study = operator.study(name)
        members = (*study.waiting_for, *study.absent)
        return sorted(member.site for member in members if "max_epsilon = inf" in member.note)

    for name in STUDIES:
        wait_until(lambda name=name: list_refusing_sites(name) == list(SITES), f"{name}'s refusals")
    study = operator.study(TRAINING_STUDY)
    assert "waiting for replies: 0 of 3" in study.activity
    assert [member.standing for member in study.members if member.site in SITES] == [
        Member.JOINED
    ] * len(SITES)


def allow_studies_without_noise(site_directory):
    config_path = site_directory / "site.toml"
    config = config_path.read_text().replace("[policy]", "[policy]\nmax_epsilon = inf")
    config_path.write_text(config)


def assert_selector_memory(operator, decision):
    """The selector counts an earlier grant's reviews only if it finds its baseline and tally."""
    grants = [g for g in operator.grants(REVIEW_STUDY).grants if g.stage < decision.stage]
    assert {verdict.site: verdict.scores["reviewed"] for verdict in decision.verdicts} == {
        site: sum(grant.reviewed for grant in grants if grant.site == site) for site in SITES
    }


def assert_replay_is_rejected(operator, expected):
    """A replay reads the stored situation, which lacks evidence that `audit` now needs."""
    for decision in expected["decisions"]:
        with pytest.raises(ConflictError, match=r"cannot be replayed: .*label_scores.*unchanged"):
            operator.decision(REVIEW_STUDY, decision["stage"], replay=True)


def assert_reports(operator, expected):
    report = html.unescape(operator.report(REVIEW_STUDY))
    assert "no noise" in report
    results = expected["studies"][REVIEW_STUDY]["results"]
    assert results[-1]["advice"] in report
    for result in results:
        assert f"{result['accuracy']:.1%}" in report
    for grant in expected["ledger"]["grants"]:
        assert grant["reason"] in report
        assert grant["reason"] in html.unescape(operator.report(REVIEW_STUDY, grant["site"]))


def assert_credentials(operator, root, address):
    for name in ("viewer", "operator", "revoked"):
        set_address(root / f"{name}.json", address)
    with Operator(root / "operator.json") as user:
        assert user.users()
    with Operator(root / "viewer.json") as user:
        assert user.status().studies
        with pytest.raises(Exception, match="viewer"):
            user.users()
    with Operator(root / "revoked.json") as user, pytest.raises(Exception, match="revoked"):
        user.status()

    invitation = read_invitation(root / f"{INVITED_SITE}.invitation", address)
    if (root / "restored").exists():
        with pytest.raises(Exception, match="expired"):
            run_agent_command(root / "sites" / INVITED_SITE, "enroll", invitation)
        invitation = operator.invite(INVITED_SITE)
    run_agent_command(root / "sites" / INVITED_SITE, "enroll", invitation)
    states = {account.name: get_state_name(account) for account in operator.sites()}
    assert states[INVITED_SITE] == "ENROLLED"


def complete_study(operator, name, first_new_stage):
    """Cancels the grants from `first_new_stage` on, which depend on the current algorithms."""

    def advance_study():
        study = operator.study(name)
        assert not study.problem
        for grant in operator.grants(name).grants:
            if grant.stage >= first_new_stage and get_state_name(grant) == "OFFERED":
                operator.cancel_grant(name, grant.stage, grant.site)
        return get_state_name(study) == "COMPLETED"

    wait_until(advance_study, f"study {name} to complete", interval_seconds=0.2)
    study = operator.study(name)
    assert [result.stage for result in study.results] == list(range(1, study.stages + 2))


def assert_studies_complete(operator, root, address, expected):
    directories = {site: root / "sites" / site for site in SITES}
    partial_site, answers_path = expected["partial_site"], root / "remaining-answers.csv"
    with ExitStack() as agents:
        for site_directory in directories.values():
            set_address(site_directory / "identity.json", address)
            agents.enter_context(start_agent(site_directory))
        # `--decide` settles the unread, waiting and disputed cases with one answer each.
        import_arguments = ("grants", "import", answers_path, "--decide", "--reader", READER)
        run_agent_command(directories[partial_site], *import_arguments)
        wait_until(lambda: operator.status().sites_online == len(SITES), "the agents to connect")
        for name in STUDIES:
            operator.resume(name)
        assert_studies_wait_for_policy(operator)
        for site_directory in directories.values():
            allow_studies_without_noise(site_directory)
        complete_study(operator, REVIEW_STUDY, first_new_stage=STORED_STAGE + 1)
        complete_study(operator, TRAINING_STUDY, first_new_stage=1)
    assert_selector_memory(operator, operator.decision(REVIEW_STUDY, STORED_STAGE + 1))

    stored_grants = expected["coordinator"]["ledger"]["grants"]
    for grant in stored_grants:
        if (grant["stage"], grant["site"]) == (STORED_STAGE, partial_site):
            grant.update(state="COMPLETED", reviewed=grant["reviews"])
            # `resume` extends the deadline if it precedes the site's report.
            del grant["changed"], grant["expire_time"]
    ledger = read_coordinator_facts(operator)["ledger"]
    assert_contains(ledger["grants"][: len(stored_grants)], stored_grants, "grants")
    assert ledger["budget"]["spent"] == sum(grant["reviewed"] for grant in stored_grants)

    expected["labels"][partial_site] |= {
        row["id"]: {"label": row["answer"]} for row in read_csv(answers_path)
    }
    assert_labels(root, expected["labels"])


def assert_labels(root, expected):
    def export_site_labels(site):
        return export_labels(root / "sites" / site, root / f"{site}-labels.csv")

    with ThreadPoolExecutor() as executor:
        for site, labels in zip(SITES, executor.map(export_site_labels, SITES), strict=True):
            assert labels.keys() == expected[site].keys()
            assert_contains(labels, expected[site], f"labels.{site}")


def assert_coordinator_state(operator, state_directory, address, expected):
    root = state_directory.parent
    assert_stored_facts(operator, expected["coordinator"])
    assert_replay_is_rejected(operator, expected["coordinator"])
    assert_purge_deletes_sketches(operator, state_directory)
    assert_stored_facts(operator, expected["coordinator"])
    assert_replay_is_rejected(operator, expected["coordinator"])
    assert_reports(operator, expected["coordinator"])
    assert_credentials(operator, root, address)


@contextmanager
def start_restored_coordinator(state_directory, *options):
    backup_path = FIXTURE_DIRECTORY / "backup.zip"
    run_command("fedmend", "restore", backup_path, "--state-dir", state_directory, *options)
    with start_coordinator(state_directory, *options) as (operator, address):
        for site in SITES:
            operator.confirm_site(site)
        for name in ("test-operator", "test-viewer"):
            operator.confirm_user(name)
        yield operator, address


def test_state_directory_opens_and_its_studies_complete(root, expected):
    with start_coordinator(root / "coordinator") as (operator, address):
        assert_coordinator_state(operator, root / "coordinator", address, expected)
        assert_studies_complete(operator, root, address, expected)


def test_backup_restores_to_sqlite(root, expected_after_restore):
    with start_restored_coordinator(root / "restored") as (operator, address):
        assert_coordinator_state(operator, root / "restored", address, expected_after_restore)


def test_backup_restores_to_postgres_and_its_studies_complete(
    root, expected_after_restore, postgres_url
):
    options = ("--database", postgres_url)
    with start_restored_coordinator(root / "restored", *options) as (operator, address):
        assert_coordinator_state(operator, root / "restored", address, expected_after_restore)
        assert_studies_complete(operator, root, address, expected_after_restore)


@pytest.mark.parametrize("site", SITES)
def test_site_directory_keeps_its_history(site, root, expected):
    assert_contains(read_site_facts(root / "sites" / site), expected["sites"][site], site)


def test_exported_model_gives_the_released_probabilities(expected):
    paths = (FIXTURE_DIRECTORY / "model.safetensors", FIXTURE_DIRECTORY / "samples.csv")
    actual = json.loads(run_command("fedmend", "predict", *paths, "--json"))
    for row in expected["predict"]["predictions"]:
        # The output has 6 decimals, and float32 results differ between processors.
        row["probabilities"] = pytest.approx(row["probabilities"], abs=1e-5)
    assert_contains(actual, expected["predict"], "predict")
