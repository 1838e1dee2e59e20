"""What a hospital sees when its data shrinks, or its directory is copied, restored or lost."""

import asyncio
import json
import math
import shutil
from contextlib import suppress

import pytest

from fedmend.errors import ConflictError, InvalidError
from fedmend.v1.operator_pb2 import Study
from fedmend_agent.agent import DirectoryRefusedError, run_agent
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.site_directory import SiteDirectory
from tests.support.hospital import FLIPPED_LABELS, make_table_lines, make_table_study
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.site_fixtures import read_rows, run_agent_command, write_rows

pytestmark = pytest.mark.anyio
LINES = make_table_lines(100)


def make_study(name="heart", stages=1, epsilon=math.inf, **overrides):
    return make_table_study(
        name,
        selector="uniform",
        budget={"stages": stages, "reviews_per_stage": 12},
        options={"rounds": 3},
        privacy={"epsilon": epsilon},
        **overrides,
    )


class Hospital:
    """The site that gets every review. Its agent can be stopped, and started elsewhere."""

    def __init__(self, federation):
        self.federation, self.agent_task = federation, None
        self.data_path = federation.directory / "records.csv"
        self.site_directory = SiteDirectory(federation.directory / "north")

    def write_data(self, lines):
        self.data_path.write_text("\n".join(lines))

    def start_agent(self):
        self.agent_task = asyncio.create_task(run_agent(self.site_directory))

    async def stop_agent(self):
        """Stop the agent, and wait until the coordinator has seen it go."""
        self.agent_task.cancel()
        with suppress(asyncio.CancelledError):
            await self.agent_task
        await self.wait_for_study(lambda study: not all(site.online for site in study.members))

    async def run_command(self, *arguments):
        return await asyncio.to_thread(run_agent_command, self.site_directory, *arguments)

    async def read_json(self, *arguments):
        return json.loads(await self.run_command(*arguments, "--json"))

    async def poll_until(self, condition, fetch, *arguments):
        """Return the first result of `await fetch(*arguments)` that meets `condition`."""
        result = None
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not condition(result := await fetch(*arguments)):
                    await asyncio.sleep(0.05)
                return result
        raise AssertionError(f"the last result was {result}")

    async def wait_for_study(self, condition, name="heart"):
        return await self.poll_until(condition, self.federation.call_operator, "study", name)

    async def wait_for_grant(self, name):
        await self.poll_until(lambda grants: name in str(grants), self.read_json, "grants")

    async def answer_grant(self, name):
        """Flip the label of each case of the grant `name`."""
        await self.wait_for_grant(name)
        with self.site_directory.open_store() as store:
            answer_unread_cases(store, "simulated reviewer", lambda _, old: FLIPPED_LABELS[old])

    async def get_spent_fraction(self):
        return (await self.read_json("privacy"))["studies"][0]["fraction_spent"]


@pytest.fixture
async def hospital(federation):
    hospital = Hospital(federation)
    hospital.write_data(LINES)
    await federation.start_coordinator()
    await federation.enroll_site(
        "south", hospital.data_path.copy(federation.directory / "south.csv")
    )
    run_agent_command(federation.site_directories["south"], "grants", "capacity", 0)
    federation.start_agents()
    await federation.enroll_site("north", hospital.data_path)
    hospital.start_agent()
    yield hospital
    hospital.agent_task.cancel()
    await asyncio.wait([hospital.agent_task])


def is_completed(study):
    return study.state == Study.COMPLETED


def is_held(study):
    return any(member.holding for member in study.members)


async def test_cut_file_holds_last_training_until_it_is_back_and_rerun_needs_approval(hospital):
    await hospital.federation.create_study(make_study(epsilon=8))
    await hospital.wait_for_grant("heart-1")
    hospital.write_data(LINES[:11])
    await hospital.answer_grant("heart-1")

    study = await hospital.wait_for_study(is_held)
    assert (study.state, study.stage) == (Study.RUNNING, 2)
    assert "client_agent accept" in str(study)
    (problem,) = (await hospital.read_json("check"))["studies"]["heart"]["problems"]
    assert "from 100 rows to 10" in problem
    hospital.write_data(LINES)
    await hospital.wait_for_study(is_completed)
    assert await hospital.get_spent_fraction() == pytest.approx(1)

    hospital.write_data(make_table_lines(110))
    await hospital.federation.call_operator("restart_stage", "heart", "more rows")
    assert "--rerun" in str(await hospital.wait_for_study(is_held))
    with pytest.raises(InvalidError, match="--yes"):
        await hospital.run_command("approve", "heart", "--rerun")
    for site_directory in hospital.federation.site_directories.values():
        output = run_agent_command(site_directory, "approve", "heart", "--rerun", "--yes")
    await hospital.wait_for_study(is_completed)
    (account,) = (await hospital.read_json("privacy"))["studies"]
    assert account["epsilon_spent"] > 8.5
    assert f"from 8 to at most {account['epsilon_spent']:.2f}" in output


async def test_follow_up_with_same_seed_and_other_features_pays_for_no_row_twice(hospital):
    for name, features in (("heart", ["age", "pulse"]), ("next", ["age", "income"])):
        await hospital.federation.create_study(make_study(name, features=features), seed=7)
        await hospital.answer_grant(f"{name}-1")
        await hospital.wait_for_study(is_completed, name)

    assert len({entry["id"] for entry in await hospital.read_json("labels")}) == 24
    assert await hospital.read_json("labels", "held", "--study", "next") == []


async def test_copy_is_refused_and_old_backup_cannot_reset_privacy_ledger(hospital, tmp_path):
    await hospital.federation.create_study(make_study(stages=2, epsilon=8))
    await hospital.wait_for_grant("heart-1")
    await hospital.run_command("backup", tmp_path / "backup")
    copy = SiteDirectory(shutil.copytree(tmp_path / "backup", tmp_path / "copy"))
    for _ in range(2):
        with pytest.raises(DirectoryRefusedError, match="second agent"):
            await run_agent(copy)
    assert "second agent" in str(await hospital.federation.call_operator("sites"))
    await hospital.answer_grant("heart-1")
    await hospital.wait_for_grant("heart-2")
    spent_fraction = await hospital.get_spent_fraction()
    await hospital.stop_agent()

    original, hospital.site_directory = hospital.site_directory, SiteDirectory(tmp_path / "backup")
    assert await hospital.get_spent_fraction() < spent_fraction
    assert "found to be a copy" in await hospital.run_command("privacy")
    with pytest.raises(DirectoryRefusedError, match="client_agent recover"):
        await run_agent(hospital.site_directory)
    assert "stage 2: offered" in await hospital.run_command("recover", "--yes")
    assert await hospital.get_spent_fraction() >= spent_fraction - 1e-9
    hospital.start_agent()
    await hospital.wait_for_study(is_completed)
    assert await hospital.get_spent_fraction() <= 1
    await hospital.stop_agent()
    with pytest.raises(DirectoryRefusedError, match="client_agent recover"):
        await run_agent(original)


async def test_moved_directory_goes_on_without_recovery(hospital, tmp_path):
    await hospital.federation.create_study(make_study())
    await hospital.wait_for_grant("heart-1")
    await hospital.stop_agent()
    moved_path = shutil.copytree(hospital.site_directory.path, tmp_path / "moved")
    hospital.site_directory = SiteDirectory(moved_path)
    hospital.start_agent()
    await hospital.answer_grant("heart-1")
    assert (await hospital.wait_for_study(is_completed)).budget.spent == 12


async def test_lost_directory_keeps_filled_worklists_and_pays_for_no_row_twice(hospital, tmp_path):
    federation, spec = hospital.federation, make_study(stages=3, epsilon=8)
    await federation.create_study(spec)
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for stage, path in enumerate(paths, 1):
        await hospital.wait_for_grant(f"heart-{stage}")
        await hospital.run_command("grants", "export", path)
        write_rows(path, [row | {"answer": "yes"} for row in read_rows(path)])
        if stage == 1:
            await hospital.run_command("grants", "import", path)
    with pytest.raises(ConflictError, match="already running"):
        await hospital.run_command("recover")
    spent_fraction = await hospital.get_spent_fraction()
    await hospital.stop_agent()
    shutil.rmtree(hospital.site_directory.path)

    invitation = await federation.call_operator("invite", "north", replace=True)
    output = await hospital.run_command("enroll", invitation, "--data", hospital.data_path)
    assert "Next: `client_agent recover`" in output
    with pytest.raises(InvalidError, match="client_agent recover"):
        await hospital.run_command("grants", "import", paths[1])
    rows = [row | {"grant": row["grant"][:-6] + "000000"} for row in read_rows(paths[1])]
    with pytest.raises(InvalidError, match="not a grant of this site"):
        await hospital.run_command("recover", write_rows(tmp_path / "other.csv", rows), "--yes")
    for _ in range(2):
        assert "approve heart" in await hospital.run_command("recover", *paths, "--yes")
    assert await hospital.get_spent_fraction() >= spent_fraction - 1e-9
    hospital.site_directory.approve_study(spec)
    hospital.start_agent()
    await hospital.answer_grant("heart-3")

    assert (await hospital.wait_for_study(is_completed)).budget.spent == 36
    assert len({entry["id"] for entry in await hospital.read_json("labels")}) == 36
    assert "noisy_counts" not in str(await hospital.read_json("sent"))
