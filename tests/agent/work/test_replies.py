"""Replies under repeated tasks, restarts, failures and changing data, and their logging."""

import json
from pathlib import Path

import numpy as np
import psutil
import pytest
from blake3 import blake3
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.learning import LEARNERS
from fedmend.learning.private import PRIVATE_LEARNERS
from fedmend.seeds import derive_seed
from fedmend.selection import SELECTORS
from fedmend.study.tasks import Replies
from fedmend_agent.commands.app import app
from fedmend_agent.work import disclosure, row_hashes
from fedmend_agent.work.extensions import Extensions
from tests.support.hospital import make_table_lines, make_table_study

pytestmark = pytest.mark.anyio
SPEC = make_table_study()


def count_tasks(components, site_data, task, sites):
    """Act as a stateful learner: add each row's first feature to its memory in every task."""
    total = site_data.get_row_memory("total", 0.0)
    total += site_data.features[:, 0]
    yield Replies(sites, {"tasks": np.round(total / site_data.features[:, 0])[None]})


async def test_repeated_task_starts_from_same_memory(agent_harness):
    async def get_task_counts(serial):
        return set((await agent_harness.run_task(SPEC, "train", serial, seed=serial))["tasks"])

    await agent_harness.join_study(SPEC, Extensions(execute_task=count_tasks))
    assert [await get_task_counts(serial) for serial in (1, 2, 2, 3)] == [{1}, {2}, {2}, {3}]
    await agent_harness.restart_agent(Extensions(execute_task=count_tasks))
    assert [await get_task_counts(serial) for serial in (3, 3, 4)] == [{3}, {3}, {4}]

    header, *lines = make_table_lines()
    agent_harness.write_data([header, *reversed(lines[5:])])  # The memory is reordered too.
    await agent_harness.restart_agent(Extensions(execute_task=count_tasks))
    assert await get_task_counts(5) == {5}
    agent_harness.write_data(make_table_lines(70))  # New rows reset the memory.
    await agent_harness.restart_agent(Extensions(execute_task=count_tasks))
    assert await get_task_counts(6) == {1}


async def test_failed_task_does_not_change_memory_and_site_rejoins(agent_harness):
    failures = [OSError("No space left on device")]

    def fail_once(*arguments):
        yield from count_tasks(*arguments)
        if failures:
            raise failures.pop()

    await agent_harness.join_study(SPEC, Extensions(execute_task=fail_once))
    assert await agent_harness.run_task(SPEC, "train") == "FAILED"
    assert await agent_harness.coordinator.receive_response() is True
    assert set((await agent_harness.run_task(SPEC, "train"))["tasks"]) == {1}


async def test_invalid_data_between_stages_is_refused_until_fixed(agent_harness, caplog):
    await agent_harness.join_study(SPEC)
    first = await agent_harness.run_task(SPEC, "describe")
    agent_harness.write_data([*make_table_lines(), "p99,1,1,1,maybe"])
    assert await agent_harness.run_task(SPEC, "describe", stage=2) == "DATA"
    assert "maybe" in caplog.text
    agent_harness.write_data(make_table_lines(120))
    assert await agent_harness.coordinator.receive_response() is True
    assert (await agent_harness.run_task(SPEC, "describe", stage=2))["rows"] > first["rows"] + 30


async def test_holdout_is_stable_when_rows_are_added_and_reordered(agent_harness):
    def get_held_out_ids():
        dataset = agent_harness.site_directory.load_dataset(SPEC)
        return set(np.array(dataset.ids)[row_hashes.get_holdout_mask(SPEC, dataset)])

    original_ids = get_held_out_ids()
    header, *lines = make_table_lines(2000)
    agent_harness.write_data([header, *reversed(lines)])
    assert {sample for sample in get_held_out_ids() if int(sample[1:]) < 60} == original_ids
    assert 340 < len(get_held_out_ids()) < 460


@pytest.mark.parametrize("group", ["person", ""])
async def test_holdout_keeps_patients_together_only_if_study_has_groups(agent_harness, group):
    header, *lines = make_table_lines(200)
    persons = np.array([f"person-{index % 40}" for index in range(200)])
    agent_harness.write_data(
        [f"{header},person", *map("{},{}".format, lines, persons, strict=True)]
    )
    spec = make_table_study(data=SPEC.data.model_dump() | {"group": group})
    seen_site_data = []

    def record_site_data(components, site_data, task, sites):
        seen_site_data.append(site_data)
        return execute_task(components, site_data, task, sites)

    await agent_harness.join_study(spec, Extensions(execute_task=record_site_data))
    await agent_harness.complete_grant(spec)
    held_out, patients = seen_site_data[0].held_out, seen_site_data[0].patients
    if group:
        assert held_out.any()
        assert not set(persons[held_out]) & set(persons[~held_out])
        np.testing.assert_equal(patients[:, None] == patients, persons[:, None] == persons)
    else:
        released_hashes = [derive_seed(0, "held out", f"'p{index}'") for index in range(200)]
        assert held_out.tolist() == [value < 0.2 * 2**63 for value in released_hashes]
        assert patients is None
    messages = agent_harness.coordinator.received_messages
    assert not any(b"person-" in message.SerializeToString() for message in messages)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* fork")
async def test_forked_data_loader_workers_run_while_channel_is_open(agent_harness):
    def assert_single_thread(worker):
        assert psutil.Process().num_threads() == 1

    def execute_with_workers(*arguments):
        fork_options = {"multiprocessing_context": "fork", "worker_init_fn": assert_single_thread}
        assert sum(DataLoader(range(10), num_workers=2, **fork_options)) == 45
        return execute_task(*arguments)

    await agent_harness.join_study(SPEC, Extensions(execute_task=execute_with_workers))
    for round_index in range(2):
        assert "weights" in await agent_harness.run_task(SPEC, "train", round_index=round_index)
    assert agent_harness.coordinator.stream_count == 1


async def test_sent_command_lists_each_message_with_size_and_digest(agent_harness):
    await agent_harness.join_study(SPEC)
    replies = [
        await agent_harness.run_task(SPEC, phase) for phase in ("describe", "probe", "train")
    ]
    await agent_harness.run_task(SPEC, "train", stage=9)
    await agent_harness.complete_grant(SPEC)
    await agent_harness.stop()
    result = CliRunner().invoke(
        app, ["sent", "--json", "--home", str(agent_harness.site_directory.path)]
    )
    log = json.loads(result.stdout)
    (receipts_entry,) = [entry for entry in log if entry["kind"] == "receipts"]
    log.remove(receipts_entry)  # Its order relative to the join is not defined.
    kinds = ["join", "describe", "probe", "train", "refusal", "assess"]
    kinds += ["grant"] * len(agent_harness.coordinator.grant_reports)
    assert [entry["kind"] for entry in log] == kinds
    for entry, reply in zip(log[1:4], replies, strict=True):
        content = b"".join(array.tobytes() for array in reply.values())
        assert entry["bytes"] == len(content)
        assert entry["blake3"] == blake3(content).hexdigest()
        shown = json.loads(agent_harness.run_command("sent", "--values", entry["id"], "--json"))
        assert shown["values"] == {name: array.tolist() for name, array in reply.items()}
    describe_text = agent_harness.run_command("sent", "--values", log[1]["id"])
    assert f"rows, int64[]:\n{replies[0]['rows']}\n" in describe_text
    assert "changed 12" in agent_harness.run_command("sent", "--values", log[-1]["id"])


async def test_disclosure_lists_exactly_the_sent_fields(agent_harness):
    await agent_harness.join_study(SPEC)
    phases = ("describe", "probe", "train", "assess")
    sent = {
        (phase, f"`{name}`", f"{values.size:,}")
        for phase in phases
        for name, values in (await agent_harness.run_task(SPEC, phase)).items()
    }
    command = ["disclose", "heart", "--home", str(agent_harness.site_directory.path)]
    page = CliRunner().invoke(app, command).stdout
    cells = [tuple(line[2:].split(" | ")[:3]) for line in page.splitlines()]
    assert {row for row in cells if row[0] in phases} == sent
    assert "not anonymous" in page


def test_privacy_page_lists_every_field_of_every_learner_and_selector():
    page = (Path(__file__).parents[3] / "docs" / "privacy.md").read_text()
    model = {"hidden": [4], "batch_norm": True}
    specs = [make_table_study(learner=name, model=model) for name in LEARNERS]
    specs += [make_table_study(selector=name) for name in SELECTORS]
    specs += [make_table_study(selector=name, privacy={"epsilon": 8}) for name in SELECTORS]
    specs += [make_table_study(learner=name, privacy={"epsilon": 8}) for name in PRIVATE_LEARNERS]
    fields = {
        name
        for spec in specs
        for _, name, _ in disclosure.iter_reply_fields(StudyComponents.from_spec(spec))
    }
    assert {"rows", "sketches", "buffers", "loss"} < fields
    assert not {name for name in fields if f"`{name}`" not in page}
