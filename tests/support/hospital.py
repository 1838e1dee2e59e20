"""A running agent with a small table, a mock coordinator, and builders for a study's tasks."""

import asyncio
import math
from contextlib import suppress

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import NoiseSource
from fedmend.site import feature_ranges, probes
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase, Task
from fedmend.v1.site_pb2 import SiteGrant
from fedmend_agent import agent
from fedmend_agent.connection.enrolment import enroll_site
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work import grant_synchronizer, worker
from tests.support.mock_coordinator import TIMEOUT_SECONDS, MockCoordinator
from tests.support.polling import wait_until_async
from tests.support.site_fixtures import run_agent_command

FLIPPED_LABELS = {"no": "yes", "yes": "no"}


def make_table_study(name="heart", features=("age", "pulse"), **overrides):
    """Return a study of `make_table_lines`, with top-level keys replaced by `overrides`."""
    values = {
        "name": name,
        "classes": ["no", "yes"],
        "data": {"kind": "table", "id": "id", "features": features},
        "model": {"kind": "linear"},
        "selector": "gpaec",
        "learner": "fedavg",
        "budget": {"stages": 3, "reviews_per_stage": 20},
        "privacy": {"epsilon": math.inf},
    }
    return StudySpec.from_dict(values | overrides, name)


def make_table_lines(row_count=60):
    """Return a CSV header and `row_count` lines. A longer table starts with the same rows."""
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    lines = (
        f"p{index},{age},{pulse},{income},{'yes' if age > 0 else 'no'}"
        for index, (age, pulse, income) in enumerate(values)
    )
    return ["id,age,pulse,income,label", *lines]


def make_task(spec, phase, stage=1, round_index=0, seed=1, models={}):  # noqa: B006
    """Return a task of `spec` whose weights or probes depend only on `seed`."""
    architecture = {"is_linear": np.ones(1, np.uint8)} if spec.model.kind == "auto" else {}
    components = StudyComponents.from_spec(spec, models=models).resolve_model(architecture)
    learner = components.learner
    state = learner.initialize_state(seed, np.array([40]))
    input_count = spec.data.input_shape[0]
    scaling = {"centre": np.zeros(input_count, "f4"), "spread": np.ones(input_count, "f4")}
    match phase := Phase(phase):
        case Phase.DESCRIBE:
            return Task(phase, stage, round_index, seed)
        case Phase.PROBE:
            arrays = probes.generate_probes(components.network, seed)[0]
        case _:
            arrays = learner.get_task_arrays(state, round_index)
            arrays |= {f"early.{name}": array for name, array in learner.get_model(state).items()}
            arrays["class.prevalence"] = np.full(len(spec.classes), 1 / len(spec.classes))
            arrays["class.error_values"] = np.ones(len(spec.classes))
            if phase is Phase.ASSESS:
                arrays |= feature_ranges.get_task_arrays(spec.data, {})
    return Task(phase, stage, round_index, seed, arrays | scaling | architecture)


def record_private_tasks(spec):
    """Return every task of the private study `spec`, from a run at one synthetic site."""
    components, rng = StudyComponents.from_spec(spec), np.random.default_rng(0)
    features = rng.normal(size=(60, *spec.data.input_shape)).astype(np.float32)
    site_data = SiteData(
        sites=("other",),
        total_row_counts=np.array([60]),
        features=features,
        labels=(features[:, 0] > 0).astype(np.int64),
        reviewed=np.zeros(60, bool),
        held_out=np.arange(60) < 12,
        capacity=np.array([UNLIMITED]),
    )
    engine, noise, tasks = Engine(components, seed=1), NoiseSource({"other": bytes(32)}), []
    state = engine.initialize_state()
    while state.phase is not Phase.DONE:
        replies = []
        if plan := engine.plan_step(state, site_data.sites):
            tasks.append(plan.task)
            replies = list(execute_task(components, site_data, plan.task, plan.sites, noise))
        state = engine.apply_replies(state, replies, Ledger(20)).state
    return tasks


def make_site_grant(stage=1, reviews=12, **overrides):
    """Return an offered SiteGrant, with fields replaced by `overrides`."""
    defaults = {"state": "OFFERED", "random_slice": 6, "receipt": b"signed"}
    return SiteGrant(stage=stage, reviews=reviews, **defaults | overrides)


class AgentHarness:
    """One agent in `directory`, run as an asyncio task against `coordinator`, a mock."""

    def __init__(self, directory):
        self.site_directory = SiteDirectory(directory / "home")
        self.data_path = directory / "records.csv"
        self.coordinator = MockCoordinator()
        self.agent_task = None
        self.write_data(make_table_lines())
        self.site_directory.create(self.data_path, max_epsilon=math.inf)

    def write_data(self, lines):
        """Replace the site's CSV file with `lines`."""
        self.data_path.write_text("\n".join(lines))

    def write_config(self, text):
        """Replace site.toml with the `data` key followed by `text`.

        Unless `text` mentions `max_epsilon`, the policy allows a study without noise.
        """
        if "max_epsilon" not in text:
            text += "" if "[policy]" in text else "\n[policy]"
            text = text.replace("[policy]", "[policy]\nmax_epsilon = inf")
        self.site_directory.config_file.write_text(f"data = '{self.data_path}'\n{text}")

    def run_command(self, *arguments):
        """Run `client_agent` with `arguments` in this process, and return its standard output."""
        return run_agent_command(self.site_directory, *arguments)

    async def enroll_site(self, *addresses):
        """Enrol with an invitation to `addresses`, and return the site's name."""
        return await enroll_site(self.site_directory, self.coordinator.make_invitation(*addresses))

    def start(self, extensions=None):
        """Start the agent, without waiting for it to connect."""
        self.agent_task = asyncio.create_task(agent.run_agent(self.site_directory, extensions))

    async def stop(self):
        """Cancel the agent, if it is running, and wait for it to end."""
        if self.agent_task and self.agent_task.cancel():
            with suppress(asyncio.CancelledError):
                await self.agent_task

    async def restart_agent(self, extensions=None):
        """Stop and start the agent, and wait for it to join its study again."""
        await self.stop()
        self.start(extensions)
        assert await self.coordinator.receive_response() is True

    async def join_study(self, spec, extensions=None, approve=True):
        """Announce `spec`, starting the agent if needed. Return True or the refusal's reason.

        If `approve`, the site approves `spec` first.
        """
        if approve:
            self.site_directory.approve_study(spec)
        self.coordinator.announce_study(spec)
        if not self.agent_task:
            await self.enroll_site()
            self.start(extensions)
        return await self.coordinator.receive_response()

    async def run_task(self, spec, phase, serial=None, **task_options):
        """Send a task from `make_task`. Return the reply's arrays or the refusal's reason."""
        task = make_task(spec, phase, **task_options)
        return await self.coordinator.run_task(spec.name, task, serial)

    async def complete_grant(self, spec, stage=1):
        """Send an Assess task, and then run `review_grant`."""
        await self.run_task(spec, "assess", stage=stage, seed=900 + stage)
        return await self.review_grant(spec, stage)

    async def review_grant(self, spec, stage=1):
        """Offer a grant, flip the label of each of its cases, and return the reviewed ids."""
        self.coordinator.announce_study(spec, make_site_grant(stage))
        reviewed_ids = []

        def flip_label(sample, label):
            reviewed_ids.append(sample)
            return FLIPPED_LABELS[label]

        with self.site_directory.open_store() as store:
            await wait_until_async(
                lambda: answer_unread_cases(store, "simulated reviewer", flip_label),
                TIMEOUT_SECONDS,
            )
        await wait_until_async(
            lambda: any(report.HasField("tally") for report in self.coordinator.grant_reports),
            TIMEOUT_SECONDS,
        )
        return reviewed_ids


@pytest.fixture
def anyio_backend():
    return "asyncio"


def shorten_agent_intervals(monkeypatch):
    """Reduce the agent's backoff, polling and retry intervals to tens of milliseconds."""
    monkeypatch.setattr(agent, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(agent, "MAX_BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr(grant_synchronizer, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(worker, "APPROVAL_POLL_SECONDS", 0.05)
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.05)


@pytest.fixture
async def agent_harness(tmp_path, monkeypatch):
    shorten_agent_intervals(monkeypatch)
    harness = AgentHarness(tmp_path)
    await harness.coordinator.start()
    yield harness
    await harness.stop()
    await harness.coordinator.stop()
