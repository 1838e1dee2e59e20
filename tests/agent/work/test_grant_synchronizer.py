import asyncio

import numpy as np
import pytest

from fedmend.v1.site_pb2 import ReportGrantRequest, SiteGrant, SiteMessage
from fedmend_agent.grants import worklists
from fedmend_agent.grants.answers import answer_unread_cases
from fedmend_agent.work import row_hashes
from tests.support.hospital import (
    FLIPPED_LABELS,
    make_site_grant,
    make_table_lines,
    make_table_study,
    make_task,
)
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.anyio
SPEC = make_table_study()
COMPLETED_GRANT = make_site_grant(
    state="COMPLETED", reviewed=12, tally={"changed": 12, "random_reviewed": 6, "random_changed": 6}
)


def get_local_states(agent_harness):
    with agent_harness.site_directory.open_store() as store, store.read() as session:
        return {grant.stage: grant.state for grant in worklists.list_grants(session)}


async def test_completed_grant_is_reported_with_tally_and_receipt(agent_harness):
    await agent_harness.join_study(SPEC)
    reviewed = await agent_harness.complete_grant(SPEC)
    assert agent_harness.coordinator.grant_reports == [COMPLETED_GRANT]
    dataset = agent_harness.site_directory.load_dataset(SPEC)
    assert not row_hashes.get_holdout_mask(SPEC, dataset)[
        [dataset.row_index_by_id[sample] for sample in reviewed]
    ].any()


async def test_reviewed_holdout_rows_have_a_guess_and_are_not_trained_on(agent_harness):
    spec = make_table_study(budget={"stages": 3, "reviews_per_stage": 20, "holdout_reviews": 5})
    await agent_harness.join_study(spec)
    trained_before = await agent_harness.run_task(spec, "train")
    await agent_harness.run_task(spec, "assess", seed=2)
    grant = make_site_grant(reviews=5, random_slice=0, holdout_reviews=5, label_quotas=[0, 0])
    agent_harness.coordinator.announce_study(spec, grant)
    await wait_until_async(lambda: get_local_states(agent_harness))
    with agent_harness.site_directory.open_store() as store:
        answer_unread_cases(store, "simulated reviewer", lambda _, label: FLIPPED_LABELS[label])
        with store.read() as session:
            cases = worklists.list_cases(session, worklists.get_grant(session, "heart-1"))
    await wait_until_async(lambda: agent_harness.coordinator.grant_reports)
    grant.state, grant.reviewed = SiteGrant.COMPLETED, 5
    assert agent_harness.coordinator.grant_reports == [grant]
    assert all(case.guess for case in cases)

    # The offset avoids the refusal of repeated weights.
    task = make_task(spec, "train", stage=2)
    task.arrays["weights"] += np.float32(1e-6)
    trained_after = await agent_harness.coordinator.run_task("heart", task)
    np.testing.assert_allclose(trained_after["weights"], trained_before["weights"], atol=1e-4)


@pytest.mark.parametrize("restored_grants", [[], [make_site_grant()]], ids=["lost", "as offered"])
async def test_completed_grant_is_reported_again_after_restore(agent_harness, restored_grants):
    await agent_harness.join_study(SPEC)
    await agent_harness.complete_grant(SPEC)
    await agent_harness.stop()
    agent_harness.coordinator.announce_study(SPEC, *restored_grants)
    agent_harness.start()
    await wait_until_async(lambda: len(agent_harness.coordinator.grant_reports) == 2)
    assert agent_harness.coordinator.grant_reports == [COMPLETED_GRANT, COMPLETED_GRANT]


async def test_grant_that_matches_ledger_is_not_reported_again(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.complete_grant(SPEC)
    await agent_harness.stop()
    agent_harness.coordinator.announce_study(SPEC, COMPLETED_GRANT, make_site_grant(2))
    agent_harness.start()
    await wait_until_async(lambda: len(get_local_states(agent_harness)) == 2)
    agent_harness.coordinator.announce_study(
        SPEC, COMPLETED_GRANT, make_site_grant(2, state=SiteGrant.EXPIRED)
    )
    await wait_until_async(lambda: get_local_states(agent_harness)[2] == "expired")
    assert agent_harness.coordinator.grant_reports == [COMPLETED_GRANT]


async def test_worklist_has_only_assessed_rows_after_file_changes(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "assess")
    header, *lines = make_table_lines(200)
    agent_harness.write_data([header, *reversed(lines[10:])])
    agent_harness.coordinator.announce_study(SPEC, make_site_grant())
    await wait_until_async(lambda: get_local_states(agent_harness))
    with agent_harness.site_directory.open_store() as store, store.read() as session:
        cases = worklists.list_cases(session, worklists.get_grant(session, None))
    assert len(cases) == 12
    assert all(10 <= int(case.sample[1:]) < 60 for case in cases)


async def test_report_interrupted_by_disconnection_is_retried(agent_harness):
    coordinator = agent_harness.coordinator
    await agent_harness.join_study(SPEC)
    coordinator.reports_enabled.clear()
    completion_task = asyncio.create_task(agent_harness.complete_grant(SPEC))
    await wait_until_async(
        lambda: any(
            isinstance(message, ReportGrantRequest) for message in coordinator.received_messages
        )
    )
    coordinator.close_stream()
    await wait_until_async(lambda: coordinator.stream_count == 2)
    coordinator.reports_enabled.set()
    await completion_task
    assert coordinator.grant_reports[-1] == COMPLETED_GRANT


async def test_first_receipt_is_reported_if_restored_study_offers_other_terms(agent_harness):
    coordinator = agent_harness.coordinator
    await agent_harness.join_study(SPEC)
    await agent_harness.complete_grant(SPEC)
    await agent_harness.stop()
    coordinator.received_messages.clear()
    coordinator.announce_study(SPEC, make_site_grant(reviews=7, receipt=b"second"))
    agent_harness.start()

    def list_reports():
        return [
            message
            for message in coordinator.received_messages
            if isinstance(message, ReportGrantRequest)
            or (isinstance(message, SiteMessage) and message.HasField("grants_reported"))
        ]

    await wait_until_async(lambda: len(list_reports()) == 2)
    request, confirmation = list_reports()
    assert request.grant == COMPLETED_GRANT
    assert confirmation.log_position > request.log_position > 0


async def test_file_cut_after_assessment_holds_the_study_and_the_worklist(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "assess")
    agent_harness.write_data(make_table_lines(10))
    agent_harness.coordinator.announce_study(SPEC, make_site_grant())

    assert await agent_harness.coordinator.receive_response() == "DATA_SHRANK"
    assert get_local_states(agent_harness) == {}
    agent_harness.write_data(make_table_lines())
    assert len(await agent_harness.review_grant(SPEC)) == 12
