"""A coordinator cannot use a recovery, or a replay, to obtain more than the site approved."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.errors import InvalidError
from fedmend.study.tasks import Phase, Task
from fedmend.v1.site_pb2 import AgentRun, RecoverSiteResponse, StudyNotice
from fedmend_agent.recovery.plan import RecoveryPlan
from tests.agent.work.test_private_study import SPEC, get_summary, make_private_study, run_tasks
from tests.support.hospital import make_table_study

pytestmark = pytest.mark.anyio


def make_notice(spec, uid, budget_spent, state="ENDED"):
    return StudyNotice(uid=uid, definition=spec.to_toml(), state=state, budget_spent=budget_spent)


def recover_site(agent_harness, *notices):
    last_run = AgentRun(id=notices[0].uid, log_position=1)
    record = RecoverSiteResponse(studies=notices, last_run=last_run)
    with agent_harness.site_directory.open_store() as store:
        RecoveryPlan(store, "north", record, []).apply_steps(agent_harness.site_directory, None)


@pytest.mark.parametrize(
    ("name", "state"), [("heart-pilot", "ACTIVE"), ("heart", "ACTIVE"), ("heart", "ENDED")]
)
async def test_invented_study_gives_a_spent_approval_no_new_budget(agent_harness, name, state):
    recover_site(agent_harness, make_notice(SPEC, "first", 1))
    recover_site(agent_harness, make_notice(make_private_study(name), "uid-heart", 1e-6, state))
    assert await agent_harness.join_study(SPEC) == "BUDGET_SPENT"


async def test_other_definition_of_a_joined_study_is_rejected(agent_harness):
    assert await agent_harness.join_study(SPEC) is True
    with pytest.raises(InvalidError, match="differs from the one that this site joined"):
        recover_site(
            agent_harness, make_notice(make_private_study(epsilon=math.inf), "uid-heart", 0)
        )


async def test_two_spent_studies_of_one_name_add_up(agent_harness):
    recover_site(agent_harness, make_notice(SPEC, "first", 1), make_notice(SPEC, "second", 1))
    assert get_summary(agent_harness)["total"]["epsilon_spent"] == pytest.approx(12.25, abs=0.05)


async def test_edited_prediction_of_no_patient_here_still_changes_the_noise(agent_harness):
    spec = make_table_study(model={"kind": "given"}, selector="audit", privacy={"epsilon": 8})
    assess_task = Task(Phase.ASSESS, 1, 0, 2)
    arrays = StudyComponents.from_spec(spec).scheme._build_task_template(assess_task)
    arrays |= {"centre": np.zeros(2, "f4"), "spread": np.ones(2, "f4")}
    tasks = [Task(Phase.DESCRIBE, 1, 0, 1), replace(assess_task, arrays=arrays)]
    path = agent_harness.data_path.with_name("predictions.csv")
    text = "id,p_no,p_yes\n" + "".join(f"p{index},0.3,0.7\n" for index in range(60))
    path.write_text(f"{text}absent,1,0\n")
    agent_harness.write_config(f"[predictions]\nheart = '{path}'\n")
    assert await agent_harness.join_study(spec) is True

    first, repeated = [(await run_tasks(agent_harness, tasks))[1]["label_scores"] for _ in range(2)]
    path.write_text(f"{text}absent,0.5,0.5\n")
    edited = (await run_tasks(agent_harness, tasks))[1]["label_scores"]
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, edited)
