import math
import pickle
import subprocess
import sys

import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase
from tests.support.studies import make_site_data, make_study

REPLAY_SCRIPT = """
import pickle, sys
import fedmend_server.service
from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend_server.studies.forecast import forecast_study

spec, sites, ledger, history = pickle.load(sys.stdin.buffer)
forecast_study(spec, {}, len(sites), 0)
engine = Engine(StudyComponents.from_spec(spec), 0)
state = engine.initialize_state()
for replies in history:
    engine.plan_step(state, sites)
    state = engine.apply_replies(state, replies, ledger).state
engine.export_model(state).to_bytes()
print(state.phase, "torch" in sys.modules)
"""


@pytest.mark.parametrize("epsilon", [8, math.inf])
def test_coordinating_dense_model_with_default_components_does_not_import_torch(epsilon):
    spec = make_study(selector="audit", learner="site-em", privacy={"epsilon": epsilon})
    site_data = make_site_data([40, 40, 40])
    noise = NoiseSource({site: site.encode().ljust(SECRET_BYTES) for site in site_data.sites})
    engine = Engine(StudyComponents.from_spec(spec), 0)
    ledger = Ledger(spec.budget.total)
    history = []
    state = engine.initialize_state()
    while state.phase is not Phase.CORRECT:
        plan = engine.plan_step(state, site_data.sites)
        replies = execute_task(engine.components, site_data, plan.task, plan.sites, noise)
        history.append(list(replies))
        state = engine.apply_replies(state, history[-1], ledger).state
    replay_input = pickle.dumps((spec, site_data.sites, ledger, history))
    assert (
        subprocess.check_output([sys.executable, "-c", REPLAY_SCRIPT], input=replay_input)
        == b"correct False\n"
    )


START_UP_SCRIPT = """
import sys

class FailingFinder:
    def find_spec(self, name, *_):
        if name == {module_name!r}:
            raise {error}

sys.meta_path.insert(0, FailingFinder())
from fedmend_workbench.cli import main
main()
"""


@pytest.mark.parametrize(
    ("module_name", "error", "command", "exit_code"),
    [
        ("resource", "ModuleNotFoundError", ["status", "--help"], 0),
        ("typer", "KeyboardInterrupt", ["status"], 130),
        ("grpc", "KeyboardInterrupt", ["status"], 130),
    ],
    ids=["Windows", "Ctrl-C before the command", "Ctrl-C in the command"],
)
def test_failed_import_at_start_up_prints_no_traceback(module_name, error, command, exit_code):
    script = START_UP_SCRIPT.format(module_name=module_name, error=error)
    result = subprocess.run(
        [sys.executable, "-c", script, *command], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr.strip()) == (exit_code, "")
