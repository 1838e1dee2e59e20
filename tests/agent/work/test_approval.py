"""A site serves only the study files that it has approved, unless `policy.studies` is set."""

import asyncio
import shutil
from pathlib import Path

import pytest

from fedmend.errors import InvalidError, NotFoundError
from tests.support.hospital import make_site_grant, make_table_study
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.anyio
SPEC = make_table_study()
WIDER_SPEC = make_table_study(features=["age", "pulse", "income"])
STUDY_TEXT = """
# Comments, key order and omitted defaults do not affect an approval.
learner = "fedavg"
selector = "gpaec"
name = "heart"
classes = ["no", "yes"]
model.kind = "linear"
privacy.epsilon = inf
budget = { reviews_per_stage = 20, stages = 3 }
data = { kind = "table", id = "id", features = ["age", "pulse"] }
"""


@pytest.fixture
def study_file(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(STUDY_TEXT)
    return path


async def test_running_agent_joins_once_study_file_is_approved(agent_harness, study_file, caplog):
    assert await agent_harness.join_study(SPEC, approve=False) == "NOT_APPROVED"
    assert "`client_agent approve heart`" in caplog.text
    assert "heart  awaits approval" in agent_harness.run_command("approve")

    assert "the columns `age`, `pulse`, `label`" in agent_harness.run_command("approve", study_file)
    assert await agent_harness.coordinator.receive_response() is True
    assert "heart  approved" in agent_harness.run_command("approve")


async def test_added_column_needs_new_approval(agent_harness, study_file, caplog):
    agent_harness.run_command("approve", study_file)
    assert await agent_harness.join_study(WIDER_SPEC, approve=False) == "NOT_APPROVED"
    assert "differs from the approved one in data.features;" in caplog.text
    assert "`income`" in agent_harness.run_command("disclose", "heart")
    assert "does not cover the offered study" in agent_harness.run_command("approve", study_file)
    with pytest.raises(InvalidError, match="pass --yes"):
        agent_harness.run_command("approve", "heart")
    assert agent_harness.site_directory.approved_studies.load_spec("heart") == SPEC

    output = agent_harness.run_command("approve", "heart", "--yes")
    assert "`income`" in output
    assert "approved before in data.features." in output
    assert await agent_harness.coordinator.receive_response() is True


async def test_enroll_approves_study_file(agent_harness, study_file):
    invitation = agent_harness.coordinator.make_invitation().encode()
    with pytest.raises(InvalidError, match=r"missing\.toml"):
        agent_harness.run_command("enroll", invitation, "--study", Path("missing.toml"))
    assert agent_harness.coordinator.credential_digest is None

    await asyncio.to_thread(agent_harness.run_command, "enroll", invitation, "--study", study_file)
    assert await agent_harness.join_study(SPEC, approve=False) is True
    other_spec = make_table_study("other")
    assert await agent_harness.join_study(other_spec, approve=False) == "NOT_APPROVED"


@pytest.mark.parametrize("name", ["*", "heart"])
async def test_study_in_policy_needs_no_approval(agent_harness, name):
    agent_harness.write_config(f'[policy]\nstudies = ["{name}"]')
    assert await agent_harness.join_study(SPEC, approve=False) is True


async def test_joined_study_stays_approved(agent_harness):
    await agent_harness.join_study(SPEC)
    shutil.rmtree(agent_harness.site_directory.approved_studies.path)
    await agent_harness.restart_agent()
    assert "rows" in await agent_harness.run_task(SPEC, "describe", stage=2)


async def test_worklist_uses_joined_study_file_if_notice_changes(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "assess")
    agent_harness.coordinator.announce_study(WIDER_SPEC, make_site_grant())
    await wait_until_async(lambda: "heart-1" in agent_harness.run_command("grants"))
    worklist_file = agent_harness.data_path.with_name("worklist.csv")
    agent_harness.run_command("grants", "export", worklist_file)
    header, *lines = worklist_file.read_text().splitlines()
    assert (len(lines), "pulse" in header, "income" in header) == (12, True, False)


async def test_approve_rejects_unknown_name_and_study_outside_policy(agent_harness, study_file):
    with pytest.raises(NotFoundError, match="neither a study file"):
        agent_harness.run_command("approve", "../site")
    agent_harness.write_config('[policy]\nstudies = ["lung"]')
    with pytest.raises(InvalidError, match=r"`policy\.studies` does not list 'heart'"):
        agent_harness.run_command("approve", study_file)
    assert agent_harness.site_directory.approved_studies.list_names() == []
