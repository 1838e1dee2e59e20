"""Conversion of the coordinator's state to the messages that operators receive."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import islice

from fedmend.learning.private.forecast import NoiseForecast
from fedmend.selection.base import Selection
from fedmend.selection.explanations import explain_missing_grants
from fedmend.study.ledger import Grant, Ledger
from fedmend.study.spec import StudySpec
from fedmend.v1 import operator_pb2 as pb
from fedmend.wire.times import to_timestamp
from fedmend_server import views
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain import privacy
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.domain.events import Event
from fedmend_server.domain.study import Study
from fedmend_server.rpc import result_messages
from fedmend_server.studies.runner import StudyRunner

_MAX_LISTED_SITES = 50
"""The length limit of `Study.waiting_for` and `Study.absent`."""


async def encode_status(coordinator: Coordinator) -> pb.Status:
    """Encode the studies, site counts and warnings of `coordinator`."""
    runners = list(coordinator.runners.values())
    return pb.Status(
        studies=[await encode_study(coordinator, runner) for runner in runners],
        sites=len(coordinator.accounts.get_active_sites()),
        sites_online=len(coordinator.connections),
        warnings=views.list_warnings(coordinator),
    )


async def encode_study(
    coordinator: Coordinator, runner: StudyRunner, *, with_details: bool = False
) -> pb.Study:
    """Encode the study of `runner`. `with_details` adds its `definition` and `members`."""
    study, message = runner.study, _encode_study_snapshot(coordinator, runner)
    if with_details:
        message.definition = study.spec.to_toml()
        message.members.extend(map(_encode_member, views.list_members(coordinator, runner)))
    if study.spec.privacy.adds_noise:
        await asyncio.to_thread(_add_spent_epsilons, message, study)
    return message


def _add_spent_epsilons(message: pb.Study, study: Study) -> None:
    message.privacy.MergeFrom(pb.Privacy(max_epsilon_spent=privacy.compute_spent_epsilon(study)))
    for member in message.members:
        member.MergeFrom(pb.Member(epsilon_spent=privacy.compute_spent_epsilon(study, member.site)))


def _encode_study_snapshot(coordinator: Coordinator, runner: StudyRunner) -> pb.Study:
    def encode_sites(sites: list[str]) -> list[pb.Member]:
        members = (views.get_member(coordinator, runner, site) for site in sites)
        return list(map(_encode_member, islice(members, _MAX_LISTED_SITES)))

    study, wait_status = runner.study, views.get_wait_status(runner)
    absent_sites = views.list_absent_sites(runner, wait_status)
    training_end = runner.estimate_training_end()
    timing = runner.round_timer.latest_timing if training_end else None
    return pb.Study(
        name=study.name,
        state=pb.Study.State.Value(study.status.name),
        stage=study.state.stage,
        stages=study.spec.budget.stages,
        phase=pb.Study.Phase.Value(study.state.phase.name),
        round=study.state.round,
        rounds=runner.executor.round_count,
        budget=encode_budget(study.ledger),
        activity=wait_status.activity,
        waiting_for=encode_sites(wait_status.sites),
        waiting_count=len(wait_status.sites),
        deadline_time=to_timestamp(wait_status.deadline),
        problem=views.get_study_error(runner),
        results=result_messages.encode_result_summaries(study),
        needs_approval=study.needs_approval,
        create_time=to_timestamp(study.created_at),
        privacy=_encode_privacy(study),
        absent=encode_sites(absent_sites),
        absent_count=len(absent_sites),
        round_timing=pb.RoundTiming(**asdict(timing)) if timing else None,
        training_end_time=to_timestamp(training_end),
    )


def _encode_privacy(study: Study) -> pb.Privacy:
    spec = study.spec.privacy
    return pb.Privacy(
        epsilon=spec.epsilon if spec.adds_noise else None,
        delta=spec.delta if spec.adds_noise else None,
        secure_aggregation=spec.secure_aggregation,
        description=privacy.describe_study_guarantee(study),
    )


def _encode_member(member: views.MemberView) -> pb.Member:
    """Encode `member`. The proto calls its membership state `standing`."""
    return pb.Member(
        site=member.site,
        standing=pb.Member.Standing.Value(member.membership_state.name),
        online=member.online,
        late=member.late,
        data_question=member.data_question,
        note=member.note,
        holding=member.holding,
    )


def encode_forecasts(
    spec: StudySpec, site_count: int, forecasts: Mapping[int, NoiseForecast]
) -> pb.NoiseForecast:
    """Encode the `forecasts` of `spec`, which are keyed by patient count."""
    message = pb.NoiseForecast(sites=site_count, guarantee=privacy.describe_guarantee(spec.privacy))
    for patient_count, forecast in forecasts.items():
        message.entries.add(
            patients=patient_count,
            accuracy_loss=forecast.accuracy_loss,
            secure_aggregation_helps=forecast.secure_aggregation_helps,
            smaller_model_helps=forecast.smaller_model_helps,
            sentences=forecast.describe(),
        )
    return message


def encode_budget(ledger: Ledger) -> pb.Budget:
    """Encode the total, free, reserved and spent reviews of `ledger`."""
    return pb.Budget(
        total=ledger.budget, free=ledger.free, reserved=ledger.reserved, spent=ledger.spent
    )


def encode_grants(study: Study, stage: int = 0, site: str = "") -> pb.ListGrantsResponse:
    """Encode the grants of `stage` and `site`. Stage 0 and an empty site match all."""
    ledger = study.ledger
    grants = [
        grant for grant in ledger.grants if stage in (0, grant.stage) and site in ("", grant.site)
    ]
    grants.sort(key=lambda grant: grant.key)
    return pb.ListGrantsResponse(
        grants=[_encode_grant(study, grant) for grant in grants], budget=encode_budget(ledger)
    )


def encode_decision(study: Study, stage: int, selection: Selection) -> pb.Decision:
    """Encode `selection`: first the sites with a grant, then the other scored sites by name."""
    grants = {grant.site: grant for grant in selection.grants}
    reasons = explain_missing_grants(selection, selection.scores)
    decision = pb.Decision(
        stage=stage,
        selector=study.spec.selector,
        advice=selection.advice,
        errors=result_messages.encode_errors(study, selection.errors) if selection.errors else None,
    )
    for site in [*grants, *sorted(selection.scores.keys() - grants.keys())]:
        grant = grants.get(site) or Grant(stage, site, 0, 0, reasons[site])
        decision.verdicts.add(
            site=site,
            reviews=grant.reviews,
            reason=grant.reason,
            scores=selection.scores.get(site),
            errors=result_messages.encode_site_errors(selection.errors, site),
            random_slice=grant.random_slice,
            holdout_reviews=grant.holdout_reviews,
            labels=_encode_grant_labels(study, grant),
        )
    return decision


def encode_account(coordinator: Coordinator, account: Account) -> pb.Account:
    """Encode `account` with its connection status."""
    return pb.Account(
        name=account.name,
        role=pb.Account.Role.Value(account.role.name),
        state=pb.Account.State.Value(views.get_enrollment_state(account).name),
        online=account.name in coordinator.connections,
        last_seen_time=to_timestamp(coordinator.connections.last_seen.get(account.name)),
        expire_time=to_timestamp(account.expires_at),
        credential_time=to_timestamp(account.credential_set_at),
        note=coordinator.agent_runs.get_refusal_cause(account.name),
    )


def encode_accounts(coordinator: Coordinator, *roles: Role) -> pb.ListAccountsResponse:
    """Encode the accounts that have one of `roles`, in name order."""
    accounts = sorted(coordinator.accounts.list_accounts(*roles), key=lambda account: account.name)
    return pb.ListAccountsResponse(
        accounts=[encode_account(coordinator, account) for account in accounts]
    )


def encode_events(events: Iterable[Event]) -> pb.ListAuditEventsResponse:
    """Encode a page of audit log `events`."""
    return pb.ListAuditEventsResponse(events=map(_encode_event, events))


def _encode_event(event: Event) -> pb.AuditEvent:
    return pb.AuditEvent(
        id=event.id, time=to_timestamp(event.at), action=event.action, **event.get_nonempty_fields()
    )


def _encode_grant(study: Study, grant: Grant) -> pb.Grant:
    label_changes = grant.tally.label_changes if grant.tally else ()
    return pb.Grant(
        stage=grant.stage,
        site=grant.site,
        state=pb.Grant.State.Value(grant.state.name),
        reviews=grant.reviews,
        random_slice=grant.random_slice,
        reviewed=grant.reviewed,
        changed=grant.tally.changed if grant.tally else None,
        reason=grant.reason,
        expire_time=to_timestamp(grant.deadline),
        labels=_encode_grant_labels(study, grant),
        holdout_reviews=grant.holdout_reviews,
        noisy=bool(grant.tally and grant.tally.noisy_counts),
        label_changes=dict(zip(study.spec.classes, label_changes, strict=False)),
    )


def _encode_grant_labels(study: Study, grant: Grant) -> list[pb.GrantLabel]:
    labels = [
        pb.GrantLabel(name=name, quota=quota)
        for name, quota in zip(
            study.spec.label_task.review_classes, grant.label_quotas, strict=False
        )
    ]
    for part in grant.tally.by_label if grant.tally else ():
        labels[part.label].reviewed, labels[part.label].changed = part.reviewed, part.changed
    return labels
