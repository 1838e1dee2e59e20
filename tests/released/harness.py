"""Runs the two commands, and reads stored facts through the public interfaces only.

The generator records its facts with the same functions that the tests use to read them back.
"""

import csv
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from fedmend.client import Operator

SITES = ("east", "north", "south")
INVITED_SITE = "west"
REVIEW_STUDY = "mid-grant"
TRAINING_STUDY = "mid-training"
STUDIES = (REVIEW_STUDY, TRAINING_STUDY)
READER = "simulated-a"
TIMEOUT_SECONDS = 120

# Fields that describe the running process, not the stored state.
TRANSIENT_FIELDS = {
    "activity",
    "deadline_time",
    "last_seen_time",
    "rounds",
    "waiting_count",
    "waiting_for",
}


def build_command(program, *arguments):
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def build_environment():
    """Omits the variables that would direct a process to another coordinator or to a proxy."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FEDMEND_") and not name.lower().endswith("_proxy")
    }
    return inherited | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def run_command(program, *arguments):
    """Returns the standard output."""
    command = build_command(program, *arguments)
    result = subprocess.run(
        command, env=build_environment(), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, f"{command} exited with {result.returncode}: {result.stderr}"
    return result.stdout


def run_agent_command(site_directory, *arguments):
    return run_command("client_agent", *arguments, "--home", site_directory)


def query_agent(site_directory, *arguments):
    return json.loads(run_agent_command(site_directory, *arguments, "--json"))


@contextmanager
def start_process(command, stdout=None):
    with subprocess.Popen(command, env=build_environment(), stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def start_coordinator(state_directory, *options, launcher=None):
    """Yields an Operator and the address. `launcher` replaces the `fedmend` executable."""
    command = [
        *(launcher or build_command("fedmend")),
        *("serve", "--state-dir", str(state_directory), *options),
        *("--listen", "127.0.0.1:0", "--dashboard", "off"),
    ]
    with start_process(command, stdout=subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        address = re.search(r"127\.0\.0\.1:\d+", first_line)
        assert address, f"expected an address from `fedmend serve`, got {first_line!r}"
        with Operator(state_directory) as operator:
            yield operator, address[0]


def start_agent(site_directory):
    return start_process(build_command("client_agent", "run", "--home", site_directory))


def wait_until(predicate, description, interval_seconds=0.05):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(interval_seconds)


def get_state_name(message):
    return message.State.Name(message.state)


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def convert_message(message):
    """Converts a protobuf message to JSON types, without TRANSIENT_FIELDS."""
    if message.DESCRIPTOR.name == "Timestamp":
        return message.ToJsonString()
    converted = {}
    for field in message.DESCRIPTOR.fields:
        if field.name in TRANSIENT_FIELDS:
            continue
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif field.enum_type and not field.is_repeated:
            value = field.enum_type.values_by_number[value].name
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = dict(sorted(value.items()))
        elif field.is_repeated:
            value = [convert_message(item) if field.message_type else item for item in value]
        elif field.message_type:
            value = convert_message(value)
        converted[field.name] = value
    return converted


def read_coordinator_facts(operator):
    studies = {name: convert_message(operator.study(name)) for name in STUDIES}
    return {
        "studies": studies,
        "ledger": convert_message(operator.grants(REVIEW_STUDY)),
        "decisions": [convert_message(operator.decision(REVIEW_STUDY, stage)) for stage in (1, 2)],
        "sites": [convert_message(account) for account in operator.sites()],
        "users": [convert_message(account) for account in operator.users()],
        "audit": [convert_message(event) for event in operator.audit()],
    }


def read_site_facts(site_directory):
    return {
        "grants": query_agent(site_directory, "grants"),
        "corrections": query_agent(site_directory, "labels"),
        "answers": query_agent(site_directory, "labels", "answers"),
        "sent": query_agent(site_directory, "sent"),
    }


def export_labels(site_directory, output_path):
    """Returns the rows of `labels export` for the reviewed samples, by sample id."""
    run_agent_command(site_directory, "labels", "export", output_path, "--study", REVIEW_STUDY)
    return {row["id"]: row for row in read_csv(output_path) if row["status"] != "unreviewed"}
