"""A real coordinator and real agents on the test's event loop, connected by real sockets."""

import asyncio
import math

import pytest

from fedmend.client import Operator
from fedmend.v1.operator_pb2 import Study
from fedmend.wire.invitation import Invitation
from fedmend_agent.agent import run_agent
from fedmend_agent.connection.enrolment import enroll_site
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.site_directory import SiteDirectory
from fedmend_server import service
from fedmend_server.config import CoordinatorConfig
from tests.support.hospital import shorten_agent_intervals
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.polling import wait_until_async


class Federation:
    """Runs a coordinator and agents as asyncio tasks, with their files under `directory`."""

    def __init__(self, directory):
        self.directory, self.state_dir = directory, directory / "state"
        self.settings = {"listen": "127.0.0.1:0"}
        self.site_directories = {}
        self._tasks = []

    async def start_coordinator(self):
        """Start the coordinator, on its previous port if it has run before."""
        leaders = []
        config = CoordinatorConfig(self.state_dir, **self.settings)
        self._tasks.append(task := asyncio.create_task(service.serve(config, leaders.append)))
        await wait_until_async(lambda: leaders or (task.done() and task.result()), TIMEOUT_SECONDS)
        if not config.addresses:
            self.settings["listen"] = leaders[0].addresses[0]

    async def call_operator(self, method_name, *arguments, **options):
        """Call a method of Operator on a worker thread, and return its result."""

        def call_method():
            with Operator(self.state_dir) as operator:
                return getattr(operator, method_name)(*arguments, **options)

        return await asyncio.to_thread(call_method)

    async def enroll_site(self, site, data_path, max_epsilon=math.inf):
        """Create a directory for `site` that reads `data_path`, then invite and enrol it."""
        site_directory = self.site_directories[site] = SiteDirectory(self.directory / site)
        site_directory.create(data_path, max_epsilon=max_epsilon)
        invitation = Invitation.decode(await self.call_operator("invite", site))
        await enroll_site(site_directory, invitation)

    async def create_study(self, spec, **options):
        """Approve `spec` at every site, and create it. `options` go to Operator.create_study."""
        for site_directory in self.site_directories.values():
            site_directory.approve_study(spec)
        await self.call_operator("create_study", spec.to_toml(), **options)

    def start_agents(self, extensions=None):
        for site_directory in self.site_directories.values():
            self._tasks.append(asyncio.create_task(run_agent(site_directory, extensions)))

    async def complete_study(self, study_name, get_label, reader="simulated reviewer"):
        """Answer each case with `get_label(sample_id, current_label)` until the study completes."""
        async with asyncio.timeout(2 * TIMEOUT_SECONDS):
            while (study := await self.call_operator("study", study_name)).state != Study.COMPLETED:
                for site_directory in self.site_directories.values():
                    with site_directory.open_store() as store:
                        answer_unread_cases(store, reader, get_label)
                await asyncio.sleep(0.2)
        return study

    async def stop(self):
        """Cancel the agents and the coordinator, and assert that none had already exited."""
        while self._tasks:
            (task := self._tasks.pop()).cancel()
            await asyncio.wait([task])
            assert task.cancelled(), task.exception()


@pytest.fixture
async def federation(tmp_path, monkeypatch):
    shorten_agent_intervals(monkeypatch)
    federation = Federation(tmp_path)
    yield federation
    await federation.stop()
