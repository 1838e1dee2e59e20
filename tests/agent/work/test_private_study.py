"""A private study at an agent, against a mock coordinator that may repeat or reorder any task."""

import asyncio
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.stats import norm

from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from fedmend.study.tasks import Phase
from fedmend_agent.config import Policy
from fedmend_agent.privacy import accounts
from fedmend_agent.work.disclosure import render_disclosure
from fedmend_agent.work.extensions import Extensions
from tests.support.hospital import make_table_lines, make_table_study, record_private_tasks
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.anyio


def make_private_study(name="heart", **privacy):
    return make_table_study(
        name,
        privacy={"epsilon": 8} | privacy,
        budget={"stages": 1, "reviews_per_stage": 20},
        options={"rounds": 5},
    )


SPEC = make_private_study()


@cache
def get_tasks():
    return record_private_tasks(SPEC)


def find_task(phase, stage=1):
    return next(task for task in get_tasks() if (task.phase, task.stage) == (phase, stage))


async def run_tasks(harness, tasks, name="heart"):
    return [await harness.coordinator.run_task(name, task) for task in tasks]


async def offer_new_uid(harness, spec, uid):
    harness.coordinator.announce_study(spec, uid=uid)
    return await harness.coordinator.receive_response()


def get_summary(harness):
    return json.loads(harness.run_command("privacy", "--json"))


def get_spent_fraction(harness):
    return get_summary(harness)["studies"][-1]["fraction_spent"]


def serialize_reply(reply):
    return b"".join(values.tobytes() for values in reply.values())


def compute_delta(mu_squared, epsilon):
    """Return the δ of the Gaussian mechanism, by the formula of Balle and Wang 2018."""
    mu = np.sqrt(mu_squared)
    return norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)


class ReleaseAuditor:
    """Sums (sensitivity / noise)² over the distinct replies received, without the ledger."""

    def __init__(self, harness):
        self.harness, self.extensions = harness, Extensions(execute_task=self.execute_task)
        self.costs_by_reply, self.last_costs = {}, None

    def execute_task(self, components, site_data, task, sites, noise):
        self.last_costs = np.zeros(2)
        for field in components.get_reply_fields(task.phase, task.stage, task.round).values():
            if std := components.privacy_plan.get_noise_std(field.mechanism) * noise.scale:
                pool_index = int(field.mechanism.is_holdout)
                self.last_costs[pool_index] += (field.mechanism.sensitivity / std) ** 2
        return execute_task(components, site_data, task, sites, noise)

    async def run_task(self, task):
        response = await self.harness.coordinator.run_task("heart", task)
        if isinstance(response, dict):
            self.costs_by_reply[serialize_reply(response)] = self.last_costs
        return response

    def get_mu_squared(self, tally_cost=0.0):
        return (sum(self.costs_by_reply.values()) + np.array([tally_cost, 0])).max()


def get_tally_cost():
    plan = StudyComponents.from_spec(SPEC).privacy_plan
    return plan.get_noise_std(plan.tally_mechanism) ** -2


async def test_planned_study_spends_its_budget_at_the_planned_noise(agent_harness):
    auditor = ReleaseAuditor(agent_harness)
    assert await agent_harness.join_study(SPEC, auditor.extensions) is True
    assert get_summary(agent_harness)["total"]["epsilon_spent"] == 0

    replies = [await auditor.run_task(task) for task in get_tasks()]

    assert [reply["noise_scale"] for reply in replies if "noise_scale" in reply] == [1, 1]
    assert 0.9e-5 < compute_delta(auditor.get_mu_squared(), 8) <= 1e-5
    (study,) = get_summary(agent_harness)["studies"]
    assert 7.99 < study["epsilon_spent"] <= study["epsilon"] == 8
    messages = agent_harness.coordinator.received_messages
    fractions = [
        m.reply.budget_spent for m in messages if getattr(m, "reply", None) and m.reply.study
    ]
    assert len(fractions) == len(replies)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < 0.05
    assert fractions[-1] == pytest.approx(1)
    assert "epsilon 8.00 with no limit, at delta 1e-05" in agent_harness.run_command("privacy")
    comparison = json.loads(agent_harness.run_command("compare", "--json"))
    assert comparison["local"]["measures"]["auroc"][0] > 0.9


async def test_retry_after_restart_at_every_task_sends_equal_bytes_for_free(agent_harness):
    coordinator = agent_harness.coordinator
    await agent_harness.join_study(SPEC)
    for task in get_tasks():
        reply = await coordinator.run_task("heart", task)
        fraction = coordinator.received_messages[-1].reply.budget_spent
        await agent_harness.restart_agent()
        retry = await coordinator.run_task("heart", task, coordinator.serial)
        assert serialize_reply(retry) == serialize_reply(reply)
        assert coordinator.received_messages[-1].reply.budget_spent == fraction
    assert reply["noise_scale"] == 1


async def test_noise_comes_from_the_stored_secret(agent_harness):
    with agent_harness.site_directory.open_store() as store, store.write() as session:
        accounts.create_account(session, SPEC, secret=b"a" * 32)
    await agent_harness.join_study(SPEC)
    (first,) = await run_tasks(agent_harness, get_tasks()[:1])
    await agent_harness.join_study(make_private_study("lung"))
    (second,) = await run_tasks(agent_harness, get_tasks()[:1], "lung")

    assert serialize_reply(first) != serialize_reply(second)
    assert not any(
        b"a" * 32 in message.SerializeToString()
        for message in agent_harness.coordinator.received_messages
    )


async def test_restarted_stage_raises_noise_and_study_still_finishes(agent_harness):
    auditor = ReleaseAuditor(agent_harness)
    await agent_harness.join_study(SPEC, auditor.extensions)
    for task in get_tasks():
        if task.stage == 1:
            await auditor.run_task(replace(task, seed=task.seed + 1))
    fraction = get_spent_fraction(agent_harness)

    replies = [await auditor.run_task(task) for task in get_tasks()]

    assert all(isinstance(reply, dict) for reply in replies)
    first_scale, last_scale = (reply["noise_scale"] for reply in replies if "noise_scale" in reply)
    assert first_scale == pytest.approx(np.sqrt(0.88 / (0.88 - fraction)))
    assert last_scale > 1
    assert 0.9e-5 < compute_delta(auditor.get_mu_squared(get_tally_cost()), 8) <= 1e-5
    # The budget is spent, so this is answered only because its noise scale was stored.
    await agent_harness.restart_agent(auditor.extensions)
    assert serialize_reply(await auditor.run_task(get_tasks()[-1])) == serialize_reply(replies[-1])
    assert await auditor.run_task(replace(get_tasks()[-1], seed=5)) == "BUDGET_SPENT"


@pytest.mark.parametrize("seed", [0, 1])
async def test_random_requests_never_exceed_the_budget(agent_harness, seed):
    auditor, rng = ReleaseAuditor(agent_harness), np.random.default_rng(seed)
    agent_harness.write_config('[policy]\nstudies = ["heart"]\nmax_probes = 1000')
    await agent_harness.join_study(SPEC, auditor.extensions, approve=False)
    responses = []
    for index in range(150):
        task = get_tasks()[rng.integers(len(get_tasks()))]
        responses.append(await auditor.run_task(replace(task, seed=int(rng.integers(4)))))
        if index in (2, 5):
            assert await offer_new_uid(agent_harness, SPEC, f"uid-{index}") is True
        elif index % 40 == 39:
            await agent_harness.restart_agent(auditor.extensions)

    assert {response for response in responses if isinstance(response, str)} == {"BUDGET_SPENT"}
    assert 0.5e-5 < compute_delta(auditor.get_mu_squared(get_tally_cost()), 8) <= 1e-5
    assert (
        get_spent_fraction(agent_harness)
        >= auditor.get_mu_squared() / accounts.get_limit(SPEC) - 1e-9
    )


async def test_reply_that_differs_from_the_charged_one_is_charged_again(agent_harness):
    def execute_with_jitter(components, site_data, task, sites, noise):
        site_data.features[:] *= 1.001
        return execute_task(components, site_data, task, sites, noise)

    await agent_harness.join_study(SPEC, Extensions(execute_task=execute_with_jitter))
    task = find_task(Phase.TRAIN)
    await run_tasks(agent_harness, [task])
    cost = get_spent_fraction(agent_harness)
    responses = await run_tasks(agent_harness, [task] * int(1 / cost))

    assert [isinstance(response, dict) for response in responses[-2:]] == [True, False]
    assert get_spent_fraction(agent_harness) == pytest.approx(cost * len(responses))


async def test_nothing_is_sent_or_charged_if_the_outbound_record_fails(agent_harness):
    await agent_harness.join_study(SPEC)
    with closing(sqlite3.connect(agent_harness.site_directory.path / "agent.db")) as connection:
        connection.execute(
            "CREATE TRIGGER fail_replies BEFORE INSERT ON sent WHEN new.kind = 'train' "
            "BEGIN SELECT raise(ABORT, 'disk full'); END"
        )

    assert await run_tasks(agent_harness, [find_task(Phase.TRAIN)]) == ["FAILED"]
    assert get_spent_fraction(agent_harness) == 0


@pytest.mark.parametrize("has_review", [False, True])
async def test_replayed_stage_does_not_reveal_whether_labels_changed(agent_harness, has_review):
    describe, train = find_task(Phase.DESCRIBE), find_task(Phase.TRAIN)
    await agent_harness.join_study(SPEC)
    _, first, _ = await run_tasks(agent_harness, [describe, train, find_task(Phase.ASSESS)])
    if has_review:
        await agent_harness.review_grant(SPEC)
    assert serialize_reply((await run_tasks(agent_harness, [train]))[0]) == serialize_reply(first)

    *_, second = await run_tasks(agent_harness, [replace(describe, seed=1), describe, train])

    assert all(not np.array_equal(first[name], second[name]) for name in first)


async def test_edited_source_charges_both_pools_as_the_larger(agent_harness):
    await agent_harness.join_study(SPEC)
    await run_tasks(agent_harness, [task for task in get_tasks() if task.stage == 1])
    fraction = get_spent_fraction(agent_harness)
    agent_harness.write_data(make_table_lines(61))

    replies = await run_tasks(agent_harness, [task for task in get_tasks() if task.stage == 2])

    assert replies[-1]["noise_scale"] == pytest.approx(np.sqrt(0.5 / (0.88 - fraction)))


async def test_study_offered_again_needs_a_renewed_budget(agent_harness, caplog):
    await agent_harness.join_study(SPEC)
    await run_tasks(agent_harness, get_tasks())
    agent_harness.coordinator.announce_study(SPEC, state="ENDED")

    assert await offer_new_uid(agent_harness, SPEC, "second") == "BUDGET_SPENT"
    assert "client_agent approve heart --renew" in caplog.text
    assert "unless you pass --renew" in agent_harness.run_command("approve", "heart", "--yes")
    await agent_harness.stop()
    agent_harness.start()
    assert await agent_harness.coordinator.receive_response() == "BUDGET_SPENT"
    agent_harness.run_command("approve", "heart", "--yes", "--renew")
    assert await agent_harness.coordinator.receive_response() is True
    assert (await run_tasks(agent_harness, get_tasks()))[-1]["noise_scale"] == 1
    total = get_summary(agent_harness)["total"]["epsilon_spent"]
    assert 0.9e-5 < compute_delta(2 * accounts.get_limit(SPEC), total) <= 1e-5
    # The first uid still draws on the first account.
    assert await offer_new_uid(agent_harness, SPEC, "uid-heart") is True
    assert await run_tasks(agent_harness, [replace(get_tasks()[-1], seed=5)]) == ["BUDGET_SPENT"]


@pytest.mark.parametrize(("approve", "response"), [(True, True), (False, "BUDGET_SPENT")])
async def test_changed_study_file_gets_a_budget_only_by_approval(agent_harness, approve, response):
    agent_harness.write_config("" if approve else '[policy]\nstudies = ["heart"]')
    await agent_harness.join_study(SPEC, approve=approve)
    await run_tasks(agent_harness, get_tasks())
    changed_spec = make_private_study(epsilon=7.9)
    if approve:
        agent_harness.site_directory.approve_study(changed_spec)

    assert await offer_new_uid(agent_harness, changed_spec, "second") == response


async def test_total_limit_holds_for_concurrent_and_later_studies(agent_harness, caplog):
    agent_harness.write_config("[policy]\nmax_epsilon = 8\nmax_total_epsilon = 10")
    await agent_harness.join_study(SPEC)
    assert await agent_harness.join_study(make_private_study("lung")) is True
    await run_tasks(agent_harness, get_tasks())

    responses = await run_tasks(agent_harness, get_tasks(), "lung")

    assert isinstance(responses[0], dict)
    assert responses[-1] == "BUDGET_SPENT"
    assert 9.5 < get_summary(agent_harness)["total"]["epsilon_spent"] <= 10
    assert await agent_harness.join_study(make_private_study("skin")) == "BUDGET_SPENT"
    assert "`policy.max_total_epsilon`, which is 10" in caplog.text


@pytest.mark.parametrize(
    ("privacy", "expected_text"),
    [
        ({"epsilon": np.inf}, "set `max_epsilon = inf` under `[policy]`"),
        ({"epsilon": 8.1}, "`privacy.epsilon` is 8.1; `policy.max_epsilon` is 8"),
        ({"epsilon": 7, "delta": 1e-3}, "is 7 at delta 0.001, which is 9."),
    ],
)
async def test_default_policy_refuses_too_little_noise(
    agent_harness, caplog, privacy, expected_text
):
    spec = make_private_study(**privacy)
    agent_harness.write_config("# max_epsilon has its default")
    assert await agent_harness.join_study(spec) == "EPSILON_TOO_HIGH"
    assert expected_text in caplog.text
    with pytest.raises(InvalidError, match="would refuse heart even if approved"):
        agent_harness.run_command("approve", "heart", "--yes")

    agent_harness.write_config("[policy]\nmax_epsilon = inf")
    assert await agent_harness.coordinator.receive_response() is True
    expected_names = [] if spec.privacy.adds_noise else ["heart"]
    assert get_summary(agent_harness)["studies_without_noise"] == expected_names


@pytest.mark.parametrize("rule", ["max_epsilon = nan", "max_epsilon = 0", "max_total_epsilon = 51"])
async def test_invalid_limit_raises_error_that_names_the_key(agent_harness, rule):
    agent_harness.write_config(f"[policy]\n{rule}")
    with pytest.raises(InvalidError, match=rule.split()[0]):
        agent_harness.run_command("privacy")


async def test_exact_tally_is_withheld_until_policy_allows_no_noise(agent_harness, caplog):
    spec = make_table_study()
    await agent_harness.join_study(spec)
    await agent_harness.run_task(spec, "assess")
    agent_harness.write_config("[policy]\nmax_epsilon = 8")
    review = asyncio.create_task(agent_harness.review_grant(spec))

    await wait_until_async(lambda: "`max_epsilon = inf`" in caplog.text, TIMEOUT_SECONDS)
    assert not any(report.HasField("tally") for report in agent_harness.coordinator.grant_reports)
    agent_harness.write_config("")
    assert len(await review) == 12


def test_disclosure_states_guarantee_noise_and_retention():
    components = StudyComponents.from_spec(SPEC)
    page = render_disclosure(components, Policy())
    exact_page = render_disclosure(StudyComponents.from_spec(make_table_study()), Policy())

    std = components.scheme.get_noise_stds(Phase.DESCRIBE, 2)["patients"]
    assert f"| describe | `patients` | 1 | 2 | {std:.1f} |" in page
    assert "| describe | `capacity` | 1 | 2 | none |" in page
    assert "ε = 8 and δ = 1e-05" in page
    assert "adds no noise" not in page
    assert "adds no noise" in exact_page
    assert "ε" not in exact_page
    for text in ("never the sketches", "until its round is summed", "receives the model"):
        assert text in page
        assert text in exact_page
