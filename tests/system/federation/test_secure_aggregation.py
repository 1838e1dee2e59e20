"""Secure aggregation over gRPC, with sites that drop out and processes that restart."""

import json
import math
import shutil
from collections import defaultdict

import numpy as np
import pytest

from fedmend.engine.secure_training import SecureTraining
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError, NotFoundError
from fedmend.secure_aggregation.encoding import decode_sum
from fedmend.secure_aggregation.messages import Exchange
from fedmend.secure_aggregation.participant import Release
from fedmend.v1.operator_pb2 import Study
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.work.extensions import Extensions
from fedmend_agent.work.refusal import TaskRefusalError
from fedmend_agent.work.task_executor import TaskExecutor
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.polling import wait_until_async
from tests.support.site_fixtures import run_agent_command
from tests.support.studies import make_blobs, make_study

pytestmark = pytest.mark.anyio

KEYS, SHARES, MASK, CONFIRM, UNMASK = Exchange


class SecureFederation:
    """Records each site's inputs and the unmasked sums, and makes sites refuse exchanges."""

    def __init__(self, federation, monkeypatch):
        self.federation = federation
        self.dropouts = {}
        """The indices of the sites that refuse, by (round, attempt, exchange)."""
        self.answered_sites, self.refused_sites = defaultdict(set), defaultdict(set)
        self.noise_sources = defaultdict(list)
        self._inputs, self._sums = {}, []
        execute_agent_task, apply_sums = TaskExecutor.execute_task, SecureTraining.apply_sums

        def execute_or_refuse(executor, serial, task):
            site, step = executor.context.site_name, None
            if "secure.header" in task.arrays:
                exchange, attempt = task.arrays["secure.header"]
                step = task.round, attempt, exchange
            try:
                if int(site[-1]) in self.dropouts.get(step, ()):
                    raise TaskRefusalError(Refusal.FAILED, "a simulated dropout")
                reply = execute_agent_task(executor, serial, task)
            except TaskRefusalError:
                self.refused_sites[step].add(site)
                raise
            self.answered_sites[step].add(site)
            return reply

        def record_sums(training, state, task, group_sums):
            (group_sum,) = group_sums
            sums = decode_sum(training._get_layout(task), group_sum.words)
            self._sums.append((task.round, group_sum.sites, sums))
            return apply_sums(training, state, task, group_sums)

        monkeypatch.setattr(TaskExecutor, "execute_task", execute_or_refuse)
        monkeypatch.setattr(SecureTraining, "apply_sums", record_sums)

    def _record_inputs(self, components, site_data, task, sites, *arguments):
        (replies,) = execute_task(components, site_data, task, sites, *arguments)
        if task.phase == "train":
            self._inputs[task.round, sites[0]] = replies.arrays
            self.noise_sources[sites[0]] += arguments
        return [replies]

    async def start_study(self, site_count, round_count, epsilon=math.inf, policy=""):
        await self.federation.start_coordinator()
        for index in range(site_count):
            features, labels = make_blobs(30, seed=index)
            np.savez(data_path := self.federation.directory / f"{index}.npz", x=features, y=labels)
            await self.federation.enroll_site(f"site-{index}", data_path)
            self.write_policy(index, policy)
        spec = make_study(
            selector="uniform",
            budget={"stages": 0},
            options={"rounds": round_count},
            privacy={"epsilon": epsilon, "secure_aggregation": True},
        )
        await self.federation.create_study(spec)
        self.federation.start_agents(Extensions(execute_task=self._record_inputs))

    def write_policy(self, index, policy):
        text = f"data = '../{index}.npz'\n[policy]\nmax_epsilon = inf\n{policy}\n"
        self.federation.site_directories[f"site-{index}"].config_file.write_text(text)

    async def restart_all(self, while_stopped=lambda: None):
        await self.federation.stop()
        while_stopped()
        await self.federation.start_coordinator()
        self.federation.start_agents(Extensions(execute_task=self._record_inputs))

    async def wait_for_responses(self, step, site_count):
        """Wait until `site_count` sites have answered or refused `step`."""

        def has_responses():
            return len(self.answered_sites[step] | self.refused_sites[step]) == site_count

        await wait_until_async(has_responses, TIMEOUT_SECONDS)

    async def complete_study(self):
        """Check each round's sum against its inputs, and return the site indices in each sum."""
        study = await self.federation.complete_study("study", None)
        assert study.state == Study.COMPLETED
        for round_index, sites, sums in self._sums:
            for name, values in sums.items():
                expected = sum(self._inputs[round_index, site][name][0] for site in sites)
                np.testing.assert_allclose(values, expected, atol=1e-3)
        return {index: "".join(site[-1] for site in sites) for index, sites, _ in self._sums}


@pytest.fixture
def secure(federation, monkeypatch):
    return SecureFederation(federation, monkeypatch)


async def test_dropouts_and_restarts_in_every_exchange_leave_the_sums_exact(secure):
    secure.dropouts = {
        (0, 0, KEYS): [0],
        (0, 0, SHARES): [1],
        (1, 0, MASK): [1],
        (3, 0, MASK): [3],
        (3, 0, CONFIRM): [3],
        (5, 0, UNMASK): [4],
        (7, 0, MASK): [5, 6],
        (8, 1, MASK): [0, 1],  # No budget is left to repeat the last round, so it is skipped.
    }
    blocked_steps = [(0, 0, KEYS), (0, 0, SHARES), (1, 0, MASK), (3, 0, CONFIRM), (5, 0, UNMASK)]
    for step in blocked_steps:  # Three refusals leave too few sites, so the step stays open.
        secure.dropouts[step] += [5, 6]
    await secure.start_study(site_count=7, round_count=9, epsilon=8)
    for step in blocked_steps:
        await secure.wait_for_responses(step, 7)
        await secure.restart_all(lambda step=step: secure.dropouts[step].__delitem__(slice(1, 3)))
    assert await secure.complete_study() == {
        0: "23456",
        1: "023456",
        2: "0123456",
        3: "012456",
        4: "012456",
        5: "0123456",
        6: "012356",
        7: "01234",
    }
    first, second, _ = secure.noise_sources["site-2"][-3:]
    assert first.releases == {"site-2": Release(threshold=6, repeat_index=0)}
    assert second.releases == {"site-2": Release(threshold=5, repeat_index=1)}
    assert second.scale > first.scale == 1, "the failed attempt was not charged"


async def test_noise_is_shared_only_with_a_trusted_roster_and_a_restore_gets_new_keys(secure):
    await secure.start_study(
        site_count=3, round_count=3, epsilon=8, policy="roster_fingerprints = []"
    )
    await secure.wait_for_responses((0, 0, MASK), 3)
    assert not secure.answered_sites[0, 0, MASK]
    homes = list(secure.federation.site_directories.values())
    reports = [json.loads(run_agent_command(home, "peers", "study", "--json")) for home in homes]
    assert reports[0] == reports[1] == reports[2]
    assert len({*reports[0]["identity_keys"].values()}) == 3
    fingerprint = reports[0]["fingerprint"]
    with pytest.raises(InvalidError, match="shown different peers"):
        run_agent_command(homes[2], "peers", "study", "--trust", "0000")
    with pytest.raises(NotFoundError, match="site-7"):
        run_agent_command(homes[1], "peers", "study", "--forget", "site-7")
    assert fingerprint not in run_agent_command(homes[1], "peers", "study", "--forget", "site-2")

    def trust_roster_and_restore_site():
        run_agent_command(homes[0], "peers", "study", "--trust", fingerprint)
        secure.write_policy(1, f"roster_fingerprints = ['{fingerprint}']")
        secure.write_policy(2, "")
        path = homes[0].path
        shutil.copytree(path.rename(path.with_name("backup")), path)

    await secure.restart_all(trust_roster_and_restore_site)
    assert await secure.complete_study() == {0: "012", 1: "012", 2: "012"}
    assert len(secure.answered_sites[0, 1, MASK]) == 3
    releases = [secure.noise_sources[f"site-{i}"][-1].releases[f"site-{i}"] for i in range(3)]
    assert [release.shares_noise for release in releases] == [True, True, False]


async def test_stage_restarts_when_too_few_sites_remain_for_a_roster(secure):
    secure.dropouts[0, 0, KEYS] = [3, 4]
    await secure.start_study(site_count=5, round_count=1)
    await secure.wait_for_responses((0, 0, KEYS), 5)
    for site in ("site-3", "site-4"):
        await secure.federation.call_operator("remove_member", "study", site)
    assert await secure.complete_study() == {0: "012"}
