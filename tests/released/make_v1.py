"""Generates the fixtures of format version 1. It must be run against commit 784ad75.

Copy this directory into a checkout of that commit, install the checkout, and run from its root:

    python -m tests.released.make_v1

The data is synthetic, the readers are simulated, and every key is generated for these fixtures.
Never regenerate them to make a test pass: a failure means that released data needs a migration.

| File in v1/         | Content                                                                |
|---------------------|------------------------------------------------------------------------|
| deployment.tar.xz   | The state directory, three site directories with their CSVs, access    |
|                     | files, an unused invitation, and a worklist with the remaining answers |
| backup.zip          | `fedmend backup` of the same state                                     |
| model.safetensors   | `fedmend study export` of the study in mid-grant                       |
| samples.csv         | The input of `fedmend predict`                                         |
| expected.json       | What the release reported about all of these                           |

Nothing expires before EXPIRY. Open grants are extended through the API. The release has no option
for the other lifetimes, so LAUNCHER raises two constants and `extend_credentials` sets one column.
"""

import json
import random
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import fedmend
from tests.released.harness import (
    INVITED_SITE,
    READER,
    REVIEW_STUDY,
    SITES,
    TRAINING_STUDY,
    export_labels,
    get_state_name,
    query_agent,
    read_coordinator_facts,
    read_csv,
    read_site_facts,
    run_agent_command,
    run_command,
    start_agent,
    start_coordinator,
    wait_until,
    write_csv,
)

RELEASE_COMMIT = "784ad75"
OUTPUT_DIRECTORY = Path(__file__).parent / "v1"
EXPIRY = datetime(2120, 1, 1, tzinfo=UTC)
CLASSES = ("low", "medium", "high")
FEATURES = ("a", "b", "c", "d")
ROW_COUNT = 200
NOISE_RATES = {"east": 0.35, "north": 0.35, "south": 0.3}
SECOND_READER = "simulated-b"

LAUNCHER = """
from datetime import timedelta
from fedmend_server.identity import authority, directory
from fedmend_workbench.cli import main

authority._AUTHORITY_LIFETIME = directory._MAX_INVITATION_LIFETIME = timedelta(days=36500)
main()
"""

STUDY_TEMPLATE = """
name = "{name}"
classes = {classes}
sites = {sites}
data = {{ kind = "table", id = "sample", label = "grade", features = {features} }}
model = {{ kind = "mlp", hidden = [8] }}
options = {{ rounds = {rounds} }}
budget = {{ stages = {stages}, reviews_per_stage = 54 }}
"""


def require_release():
    source_directory = Path(fedmend.__file__).parent
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=source_directory, text=True)
    if not commit.startswith(RELEASE_COMMIT):
        sys.exit(f"fedmend is at commit {commit[:7]}, expected {RELEASE_COMMIT}")


def format_study(name, stages, rounds):
    lists = {"classes": CLASSES, "sites": SITES, "features": FEATURES}
    arrays = {key: json.dumps(values) for key, values in lists.items()}
    return STUDY_TEMPLATE.format(name=name, stages=stages, rounds=rounds, **arrays)


def generate_rows(prefix, row_count, noise_rate):
    """Returns the rows, and the true label of each by sample id."""
    generator = random.Random(prefix)
    rows, true_labels = [], {}
    for row_index in range(row_count):
        sample_id, class_index = f"{prefix}-{row_index:03}", generator.randrange(len(CLASSES))
        true_labels[sample_id] = label = CLASSES[class_index]
        if generator.random() < noise_rate:
            label = generator.choice([other for other in CLASSES if other != label])
        features = {
            name: f"{generator.gauss(10 * index + 4 * (index == class_index), 1):.2f}"
            for index, name in enumerate(FEATURES)
        }
        if row_index % 25 == 3:
            features["d"] = "?"
        rows.append({"sample": sample_id, **features, "grade": label})
    return rows, true_labels


def enroll_site(operator, site_directory):
    """Returns the true labels."""
    site = site_directory.name
    run_agent_command(site_directory, "enroll", operator.invite(site))
    rows, true_labels = generate_rows(site, ROW_COUNT, NOISE_RATES[site])
    write_csv(site_directory / "records.csv", rows)
    # `enroll --data` would store an absolute path.
    config_path = site_directory / "site.toml"
    config = config_path.read_text().replace('# data = "/srv/records.csv"', 'data = "records.csv"')
    config_path.write_text(config)
    return true_labels


def create_accounts(operator, root):
    for role in ("viewer", "operator"):
        operator.add_user(f"test-{role}", role).save(root / f"{role}.json")
    operator.add_user("test-revoked", "viewer").save(root / "revoked.json")
    operator.revoke_user("test-revoked", "no longer needed")
    invitation = operator.invite(INVITED_SITE, ttl=EXPIRY - datetime.now(UTC))
    (root / f"{INVITED_SITE}.invitation").write_text(invitation)
    operator.add_member(REVIEW_STUDY, INVITED_SITE)
    operator.invite("central")
    operator.add_member(REVIEW_STUDY, "central")
    operator.revoke_site("central", "invited in error")


def wait_for_grants(operator, stage):
    """Returns the granted sites, in descending order of reviews."""
    wait_until(lambda: operator.grants(REVIEW_STUDY, stage=stage).grants, f"stage {stage} grants")
    grants = operator.grants(REVIEW_STUDY, stage=stage).grants
    return [grant.site for grant in sorted(grants, key=lambda grant: -grant.reviews)]


def export_worklist(site_directory, stage, true_labels):
    """Returns the worklist's rows, answered with the true labels."""
    wait_until(
        lambda: f"{REVIEW_STUDY}-{stage}" in str(query_agent(site_directory, "grants")),
        f"the stage {stage} grant at {site_directory.name}",
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "worklist.csv"
        run_agent_command(site_directory, "grants", "export", path)
        return [row | {"answer": true_labels[row["id"]]} for row in read_csv(path)]


def import_answers(site_directory, rows, reader=READER):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "worklist.csv"
        write_csv(path, rows)
        run_agent_command(site_directory, "grants", "import", path, "--reader", reader)


def answer_partly(site_directory, rows):
    """Leaves cases 1-6 settled, 7 disputed, 8-9 waiting, 10 undone and the rest unread."""
    assert len(rows) > 10, f"expected more than 10 cases, got {len(rows)}"
    run_agent_command(site_directory, "grants", "readers", 2, "--reader", READER)
    import_answers(site_directory, rows[:10])
    other_class = next(name for name in CLASSES if name != rows[6]["answer"])
    second_answers = [*rows[:6], rows[6] | {"answer": other_class}, rows[9]]
    import_answers(site_directory, second_answers, SECOND_READER)
    run_agent_command(site_directory, "labels", "undo", rows[9]["id"], "--reader", SECOND_READER)


def run_studies(operator, root):
    """Returns the name of the site whose grant is partly answered."""
    directories = {site: root / "sites" / site for site in SITES}
    true_labels = {}
    for site_directory in directories.values():
        true_labels |= enroll_site(operator, site_directory)
    run_agent_command(directories["south"], "grants", "capacity", 40)
    run_agent_command(directories["north"], "rotate")

    with ExitStack() as agents:
        for site_directory in directories.values():
            agents.enter_context(start_agent(site_directory))
        operator.create_study(format_study(REVIEW_STUDY, stages=3, rounds=20), seed=1)
        for site in wait_for_grants(operator, 1):
            rows = export_worklist(directories[site], 1, true_labels)
            rows[-1]["answer"] = "cannot tell"
            import_answers(directories[site], rows)

        granted_sites = wait_for_grants(operator, 2)
        assert len(granted_sites) >= 2, f"expected 2 or more stage 2 grants, got {granted_sites}"
        partial_site, finished_site, *declining_sites = granted_sites
        operator.extend_grant(REVIEW_STUDY, 2, partial_site, EXPIRY)
        worklists = {s: export_worklist(directories[s], 2, true_labels) for s in granted_sites}
        import_answers(directories[finished_site], worklists[finished_site])
        answer_partly(directories[partial_site], worklists[partial_site])
        write_csv(root / "remaining-answers.csv", worklists[partial_site][6:])
        for site in declining_sites:
            run_agent_command(directories[site], "grants", "decline")
        expected_states = dict.fromkeys(declining_sites, "DECLINED")
        expected_states |= {partial_site: "ACCEPTED", finished_site: "COMPLETED"}

        def is_progress_reported():
            grants = {grant.site: grant for grant in operator.grants(REVIEW_STUDY, stage=2).grants}
            states = {site: get_state_name(grant) for site, grant in grants.items()}
            # `reviewed` is 7 if the undone case was reported before the undo.
            return states == expected_states and grants[partial_site].reviewed >= 6

        wait_until(is_progress_reported, "the sites' progress reports")
        operator.set_budget(REVIEW_STUDY, 170)
        create_accounts(operator, root)

        operator.create_study(format_study(TRAINING_STUDY, stages=1, rounds=30), seed=2)
        wait_until(lambda: operator.study(TRAINING_STUDY).round >= 15, "round 15", 0.001)
        operator.pause(TRAINING_STUDY)
    study = operator.resume(TRAINING_STUDY)  # It cannot advance: the agents have stopped.
    assert (study.stage, study.phase) == (1, study.TRAIN), f"expected mid-training, got {study}"
    return partial_site


def extend_credentials(state_directory):
    """A site's credential expires 365 days after `credential_set_at`."""
    with closing(sqlite3.connect(state_directory / "fedmend.db")) as connection, connection:
        connection.execute(
            "UPDATE accounts SET credential_set_at = ? "
            "WHERE role = 'site' AND credential_hash IS NOT NULL",
            [f"{EXPIRY:%Y-%m-%d %H:%M:%S.%f}"],
        )


def write_archive(root, output_path):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(output_path, "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


def write_fixtures(root):
    state_directory = root / "coordinator"
    model_path = OUTPUT_DIRECTORY / "model.safetensors"
    samples_path = OUTPUT_DIRECTORY / "samples.csv"
    launcher = [sys.executable, "-c", LAUNCHER]
    with start_coordinator(state_directory, launcher=launcher) as (operator, _):
        expected = {"partial_site": run_studies(operator, root)}
    extend_credentials(state_directory)
    with start_coordinator(state_directory) as (operator, _):
        operator.export(REVIEW_STUDY, model_path)
        expected["coordinator"] = read_coordinator_facts(operator)
        backup_path = OUTPUT_DIRECTORY / "backup.zip"
        run_command("fedmend", "backup", backup_path, "--state-dir", state_directory)
    write_archive(root, OUTPUT_DIRECTORY / "deployment.tar.xz")

    directories = {site: root / "sites" / site for site in SITES}
    expected["sites"] = {site: read_site_facts(directories[site]) for site in SITES}
    expected["labels"] = {s: export_labels(directories[s], root / f"{s}.csv") for s in SITES}
    rows, _ = generate_rows("new", row_count=8, noise_rate=0)
    write_csv(samples_path, [{key: row[key] for key in ("sample", *FEATURES)} for row in rows])
    output = run_command("fedmend", "predict", model_path, samples_path, "--json")
    expected["predict"] = json.loads(output)
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    require_release()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        write_fixtures(Path(directory))


if __name__ == "__main__":
    main()
