"""The template values of each page.

A builder runs on the coordinator's event loop and reads its state without awaiting in between,
so the values are a consistent snapshot. Only then does it query the audit log, if it must.
Builders raise NotFoundError for an unknown study, site or stage.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from fedmend.engine.registry import get_selector_class
from fedmend.errors import InvalidError, NotFoundError
from fedmend.selection.explanations import explain_missing_grants
from fedmend.study.tasks import Phase
from fedmend_server import views
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import records
from fedmend_server.dashboard.audit_search import read_event_table
from fedmend_server.dashboard.overrides import load_overrides
from fedmend_server.dashboard.pagination import (
    PaginatedTable,
    TableQuery,
    parse_positive_integer,
)
from fedmend_server.dashboard.rendering import Page
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.domain.study import MembershipState, Study
from fedmend_server.studies.runner import StudyRunner

MAX_SUMMARY_ROWS = 8
"""The number of sites, awaited sites, classes and grants that the summary page lists."""


@dataclass(frozen=True)
class SiteRow:
    """A site's current state (`member`) and its history (`record`) in one study."""

    member: views.MemberView
    record: records.SiteRecord

    @property
    def condition(self) -> str:
        return get_site_condition(self.member)


def get_site_condition(member: views.MemberView) -> str:
    """Return "holding", "late", "online" or "offline", or else a state other than "joined"."""
    if member.membership_state is not MembershipState.JOINED:
        return member.membership_state
    if member.holding:
        return "holding"
    return "late" if member.late else "online" if member.online else "offline"


def build_overview_page(coordinator: Coordinator) -> Page:
    """Build the list of studies: unfinished before finished, then newest first."""
    newest_first = list(coordinator.runners.values())[::-1]
    runners = sorted(newest_first, key=lambda runner: runner.study.is_finished)
    return Page(
        "overview",
        progress_by_study=[_get_progress(runner) for runner in runners],
        site_count=len(coordinator.accounts.get_active_sites()),
        online_count=len(coordinator.connections),
    )


def build_accounts_page(coordinator: Coordinator, query: TableQuery) -> Page:
    """Build the table of the site accounts that match `query`."""
    connections = coordinator.connections

    def get_account_state(account: Account) -> str:
        if (state := views.get_enrollment_state(account)) is not views.EnrollmentState.ENROLLED:
            return state
        if account.name in connections:
            return "online"
        return "refused" if coordinator.agent_runs.get_refusal_cause(account.name) else "offline"

    accounts = sorted(coordinator.accounts.list_accounts(Role.SITE), key=attrgetter("name"))
    table = PaginatedTable.from_rows(accounts, query, attrgetter("name"), get_account_state)
    rows = [
        (account, get_account_state(account), connections.last_seen.get(account.name))
        for account in table.rows
    ]
    return Page("accounts", table=table, rows=rows)


async def build_audit_log_page(coordinator: Coordinator, query: TableQuery) -> Page:
    """Build the table of the audit log's events that match `query`."""
    table = await coordinator.database.run_read(partial(read_event_table, query=query))
    return Page("audit_log", table=table)


async def build_summary_page(coordinator: Coordinator, study_name: str) -> Page:
    """Build the progress, totals, charts and leading rows of `study_name`."""
    runner = coordinator.get_runner(study_name)
    site_rows, progress = _build_site_rows(coordinator, runner), _get_progress(runner)
    awaited_members = sorted(
        (views.get_member(coordinator, runner, site) for site in progress["wait_status"].sites),
        key=lambda member: not member.note,
    )
    grants = runner.study.ledger.grants
    latest_grants = sorted(grants, key=lambda grant: (-grant.stage, -grant.reviews, grant.site))
    return Page(
        "summary",
        **progress,
        max_rows=MAX_SUMMARY_ROWS,
        awaited_members=awaited_members[:MAX_SUMMARY_ROWS],
        **_get_absences(coordinator, runner, progress["wait_status"]),
        condition_counts=Counter(row.condition for row in site_rows),
        estimates=[estimate for row in site_rows if (estimate := row.record.latest_estimate)],
        site_rows=site_rows[:MAX_SUMMARY_ROWS],
        totals=records.GrantTotals(grants),
        latest_grants=latest_grants[:MAX_SUMMARY_ROWS],
        stage_records=records.build_stage_records(runner.study),
        overrides=await load_overrides(coordinator.database, runner.study),
    )


def build_sites_page(coordinator: Coordinator, study_name: str, query: TableQuery) -> Page:
    """Build the table of the sites of `study_name` that match `query`."""
    runner = coordinator.get_runner(study_name)
    rows = _build_site_rows(coordinator, runner)
    table = PaginatedTable.from_rows(
        rows, query, attrgetter("member.site"), attrgetter("condition")
    )
    return Page("sites", study=runner.study, table=table)


async def build_site_page(coordinator: Coordinator, study_name: str, site: str) -> Page:
    """Build the grants, error rates and scores of `site` in `study_name`."""
    runner = coordinator.get_runner(study_name)
    record = _build_site_record(runner, site)
    row = SiteRow(views.get_member(coordinator, runner, site), record)
    study = runner.study
    overrides = await load_overrides(coordinator.database, study)
    return Page("site", study=study, row=row, record=record, overrides=overrides)


def build_evaluation_page(coordinator: Coordinator, study_name: str, query: TableQuery) -> Page:
    """Build the latest model's measures and curves, and those of the sites that match `query`."""
    study = coordinator.get_runner(study_name).study
    stage_metrics = [result.metrics for result in study.results if result.metrics]
    sites = sorted(stage_metrics[-1].sites) if stage_metrics else []
    table = PaginatedTable.from_rows(sites, query, str, lambda _: "measured")
    return Page("evaluation", study=study, table=table)


async def build_ledger_page(coordinator: Coordinator, study_name: str, query: TableQuery) -> Page:
    """Build the table of the grants of `study_name` that match `query`, latest stage first."""
    study = coordinator.get_runner(study_name).study
    grants = sorted(study.ledger.grants, key=lambda grant: (-grant.stage, grant.site))
    return Page(
        "ledger",
        study=study,
        table=PaginatedTable.from_rows(grants, query, attrgetter("site"), attrgetter("state")),
        totals=records.GrantTotals(grants),
        overrides=await load_overrides(coordinator.database, study),
    )


async def build_selection_page(
    coordinator: Coordinator, study_name: str, stage: str, query: TableQuery
) -> Page:
    """Build each site's reviews in `stage`, with the selector's reason, scores and any override."""
    study = coordinator.get_runner(study_name).study
    result, selection = study.get_selection(parse_positive_integer(stage, "stage"))
    overrides = await load_overrides(coordinator.database, study)
    selected_grants = {grant.site: grant for grant in selection.grants}
    ledger_grants = {
        grant.site: grant for grant in study.ledger.grants if grant.stage == result.stage
    }
    other_sites = {*selection.scores, *ledger_grants, *study.joined_sites} - selected_grants.keys()

    def get_category(site: str) -> str:
        if (result.stage, site) in overrides:
            return "overridden"
        return "chosen" if site in selected_grants else "passed over"

    sites = [*selected_grants, *sorted(other_sites)]
    table = PaginatedTable.from_rows(sites, query, str, get_category)
    return Page(
        "selection",
        study=study,
        result=result,
        table=table,
        selected_grants=selected_grants,
        ledger_grants=ledger_grants,
        missing_reasons=explain_missing_grants(selection, table.rows),
        score_names=list(dict.fromkeys(*selection.scores.get(site, ()) for site in table.rows)),
        overrides=overrides,
    )


async def build_report_page(coordinator: Coordinator, study_name: str) -> Page:
    """Build the standalone report on `study_name`."""
    runner = coordinator.get_runner(study_name)
    study = runner.study
    return Page(
        "report",
        study=study,
        totals=records.GrantTotals(study.ledger.grants),
        stage_records=records.build_stage_records(study),
        site_records=records.build_site_records(study, list(study.members)),
        **_get_absences(coordinator, runner, views.get_wait_status(runner)),
        overrides=await load_overrides(coordinator.database, study),
    )


async def build_statement_page(coordinator: Coordinator, study_name: str, site: str) -> Page:
    """Build the statement of `site`. It is sent to that site, so it must mention no other."""
    runner = coordinator.get_runner(study_name)
    study, record = runner.study, _build_site_record(runner, site)
    overrides = await load_overrides(coordinator.database, study)
    return Page("statement", study=study, record=record, overrides=overrides)


def _get_absences(
    coordinator: Coordinator, runner: StudyRunner, wait_status: views.WaitStatus
) -> dict[str, Any]:
    sites = views.list_absent_sites(runner, wait_status)
    members = [views.get_member(coordinator, runner, site) for site in sites[:MAX_SUMMARY_ROWS]]
    return {"absent_members": members, "absent_count": len(sites)}


def _get_progress(runner: StudyRunner) -> dict[str, Any]:
    return {
        "study": runner.study,
        "phases": _list_stage_phases(runner.study),
        "round_count": runner.executor.round_count,
        "wait_status": views.get_wait_status(runner),
        "training_end": runner.estimate_training_end(),
        "round_timing": runner.round_timer.latest_timing,
        "error_message": views.get_study_error(runner),
    }


def _list_stage_phases(study: Study) -> list[Phase]:
    if study.state.stage > study.spec.budget.stages:
        return [Phase.DESCRIBE, Phase.TRAIN, Phase.ASSESS]
    probe_phases = [Phase.PROBE] if _has_probe_phase(study) else []
    return [Phase.DESCRIBE, *probe_phases, Phase.TRAIN, Phase.ASSESS, Phase.CORRECT]


def _has_probe_phase(study: Study) -> bool:
    try:
        selector_class = get_selector_class(study.spec.selector)
    except InvalidError:  # The selector is a plug-in that is no longer installed.
        return study.state.phase is Phase.PROBE
    if study.spec.privacy.adds_noise and selector_class.private_needs is not None:
        return "sketches" in selector_class.private_needs
    return "sketches" in selector_class.needs


def _build_site_rows(coordinator: Coordinator, runner: StudyRunner) -> list[SiteRow]:
    members = {member.site: member for member in views.list_members(coordinator, runner)}
    site_records = records.build_site_records(runner.study, list(members))
    return [SiteRow(members[record.site], record) for record in site_records]


def _build_site_record(runner: StudyRunner, site: str) -> records.SiteRecord:
    if site not in runner.study.members and site not in runner.get_invited_sites():
        raise NotFoundError(f"{site[:80]!r} is not a site of {runner.study.name}")
    return records.build_site_records(runner.study, [site])[0]
