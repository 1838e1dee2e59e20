"""Runs several sites' agents in one process: `python -m fedmend_workbench.demo.agents DIR...`

An honest site runs the same agent as `client_agent run`.
"""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedmend.allocator import configure_allocator
from fedmend.engine import task_execution
from fedmend.engine.components import StudyComponents
from fedmend.privacy.noise import NoiseSource
from fedmend.site.site_data import SiteData
from fedmend.study.ledger import Grant
from fedmend.study.tasks import Phase, Replies, Task
from fedmend.wire.invitation import Invitation
from fedmend_agent.agent import run_agent
from fedmend_agent.connection.enrolment import enroll_site
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work.extensions import Extensions
from fedmend_workbench.demo.adversary_channel import (
    REPLY_PREFIX,
    AdversaryChannel,
    Topic,
    decode_tally,
)
from fedmend_workbench.scenario.adversaries import EVIDENCE_PHASES
from fedmend_workbench.simulation.jobs import limit_to_one_thread

INVITATION_FILE = "invitation"
_EXECUTOR_THREAD_COUNT = 4
"""The size of the thread pool that all agents in the process share."""


@dataclass(frozen=True)
class AdversarialSite:
    """Agent extensions that replace a site's evidence and tallies with values from `channel`."""

    channel: AdversaryChannel

    def execute_task(
        self,
        components: StudyComponents,
        site_data: SiteData,
        task: Task,
        sites: Sequence[str],
        noise: NoiseSource | None = None,
    ) -> Iterator[Replies]:
        """Execute `task` as an honest site would, but with falsified labels and assessments."""
        if task.phase in EVIDENCE_PHASES:
            request = {"labels": site_data.labels}
            response = self.channel.send_request(Topic.LABELS, task.stage, request)
            site_data = replace(site_data, labels=response["labels"])
        (replies,) = task_execution.execute_task(components, site_data, task, sites, noise)
        if task.phase is Phase.ASSESS and components.has_evidence(task.stage):
            true_values = {REPLY_PREFIX + name: array for name, array in replies.arrays.items()}
            request = task.arrays | true_values
            response = self.channel.send_request(Topic.ASSESSMENT, task.stage, request)
            replies = replace(replies, arrays=replies.arrays | response)
        yield replies

    def falsify_grant_report(self, grant: Grant) -> Grant:
        """Return `grant` with its tally, if it has one, replaced by the falsified one."""
        if not grant.tally:
            return grant
        request = {"reviewed": np.array([grant.reviewed])}
        response = self.channel.send_request(Topic.TALLY, grant.stage, request)
        return replace(grant, tally=decode_tally(response))


def run_agent_process(site_paths: Sequence[Path]) -> None:
    """Enroll and run an agent for each of `site_paths`. This is a process's entry point."""

    async def run_agents() -> None:
        asyncio.get_running_loop().set_default_executor(
            ThreadPoolExecutor(_EXECUTOR_THREAD_COUNT, initializer=limit_to_one_thread)
        )
        await asyncio.gather(*map(_enroll_and_run_agent, site_paths))

    configure_allocator()
    asyncio.run(run_agents())


async def _enroll_and_run_agent(site_path: Path) -> None:
    site_directory = SiteDirectory(site_path)
    await enroll_site(site_directory, Invitation.decode((site_path / INVITATION_FILE).read_text()))
    extensions = None
    if (channel := AdversaryChannel(site_path)).directory.exists():
        adversary = AdversarialSite(channel)
        extensions = Extensions(
            execute_task=adversary.execute_task,
            transform_grant_report=adversary.falsify_grant_report,
        )
    await run_agent(site_directory, extensions)


if __name__ == "__main__":
    run_agent_process([Path(argument) for argument in sys.argv[1:]])
