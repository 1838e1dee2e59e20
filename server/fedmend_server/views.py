"""Read-only views for the operator API and the dashboard. They use only in-memory state."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from fedmend.study.ledger import GrantState
from fedmend.study.tasks import Phase
from fedmend_server import clock
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain import grants
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.domain.study import MembershipState, Study, StudyStatus
from fedmend_server.identity.certificates import EXPIRY_WARNING_PERIOD
from fedmend_server.studies.participation import is_short_of_privacy_budget
from fedmend_server.studies.reply_collector import ReplyCollector
from fedmend_server.studies.runner import StudyRunner

_MAX_NAMES_IN_WARNING = 10


class EnrollmentState(StrEnum):
    """The state of an account's invitation or credential."""

    INVITED = "invited"
    ENROLLED = "enrolled"
    EXPIRED = "expired"
    REVOKED = "revoked"
    UNCONFIRMED = "unconfirmed"


@dataclass(frozen=True)
class WaitStatus:
    """A study's current activity, the sites that it is waiting for, and its next deadline."""

    activity: str
    sites: list[str]
    deadline: datetime | None = None


@dataclass(frozen=True)
class MemberView:
    """The status of one site in one study."""

    site: str
    membership_state: MembershipState
    online: bool
    late: bool
    note: str
    """Why the site is not participating, or not sharing the noise. Otherwise empty."""
    holding: bool = False
    """Whether the study waits for the site with no deadline, for the reason in `note`."""
    data_question: bool = False
    """Whether a feature at the site is far from the consortium's."""


def get_wait_status(runner: StudyRunner) -> WaitStatus:
    """Return what the study of `runner` is doing or waiting for."""
    study = runner.study
    quorum = study.spec.quorum.sites
    if study.unreconciled_sites and not study.is_finished:
        activity = "waiting for sites' receipts, to charge the reviews done since the backup"
        return WaitStatus(activity, sorted(study.unreconciled_sites))
    if study.holds and not study.is_finished:
        activity = "held until these sites are ready, or are taken out by `fedmend study remove`"
        return WaitStatus(activity, sorted(study.holds))
    if study.status is StudyStatus.JOINING:
        return _get_join_status(runner)
    if study.status is not StudyStatus.RUNNING:
        return WaitStatus(study.status, [])
    if study.state.phase is Phase.CORRECT:
        return _get_review_status(runner)
    if len(study.joined_sites) < quorum:
        activity = f"too few sites: {len(study.joined_sites)} left, and {quorum} are needed"
        return WaitStatus(activity, _list_joinable_sites(runner))
    if runner.collector:
        return _get_reply_status(runner, runner.collector)
    return WaitStatus("computing", [])


def get_study_error(runner: StudyRunner) -> str:
    """Return the coordinator-side error that `runner` is retrying, or an empty string."""
    return runner.error_message or (runner.collector.error_message if runner.collector else "")


def get_member(coordinator: Coordinator, runner: StudyRunner, site: str) -> MemberView:
    """Return the status of `site` in the study of `runner`, which must be open to it."""
    membership_state = runner.study.get_membership_state(site)
    assert membership_state is not None
    return MemberView(
        site,
        membership_state,
        online=site in coordinator.connections,
        late=site in runner.late_sites,
        note=_describe_account_problem(coordinator, site)
        or _describe_participation(runner, site, is_online=site in coordinator.connections),
        holding=site in runner.study.holds and not runner.study.is_finished,
        data_question=site in runner.study.state.questioned_sites,
    )


def list_members(coordinator: Coordinator, runner: StudyRunner) -> list[MemberView]:
    """Return the members and invited sites of the study of `runner`, in name order."""
    study = runner.study
    sites = {*study.members, *(() if study.is_finished else runner.get_invited_sites())}
    return [get_member(coordinator, runner, site) for site in sorted(sites)]


def list_absent_sites(runner: StudyRunner, wait_status: WaitStatus) -> list[str]:
    """Return the sites that refuse the study of `runner` and are not in `wait_status`, by name.

    For a completed study, return the sites whose reviews the last training missed.
    """
    study = runner.study
    if study.is_finished:
        sites = study.ledger.offers_by_site.keys() - study.state.sites
        return sorted(site for site in sites if _count_unused_reviews(study, site))
    sites = runner.decline_reasons.keys() - wait_status.sites
    return sorted(site for site in sites if not study.has_ended_for(site))


def get_enrollment_state(account: Account) -> EnrollmentState:
    """Return the state of `account` at the current time."""
    if account.revoked_at:
        return EnrollmentState.REVOKED
    if (expires_at := account.expires_at) and expires_at < clock.now():
        return EnrollmentState.EXPIRED
    if not account.is_confirmed:
        return EnrollmentState.UNCONFIRMED
    return EnrollmentState.ENROLLED if account.credential_hash else EnrollmentState.INVITED


def list_warnings(coordinator: Coordinator) -> list[str]:
    """Return the storage, credential, evidence and certificate problems that need an operator."""
    warnings = [coordinator.storage_error] if coordinator.storage_error else []
    if names := [account.name for account in coordinator.accounts.value.unconfirmed_accounts]:
        warnings.append(
            "restored accounts have no access until `fedmend site confirm` or `fedmend user "
            f"confirm` ({len(names):,} left): {', '.join(names[:_MAX_NAMES_IN_WARNING])}"
        )
    runs = coordinator.agent_runs
    refused_sites = runs.list_refused_sites()[:_MAX_NAMES_IN_WARNING]
    warnings += [f"{site}: {runs.get_refusal_cause(site)}" for site in refused_sites]
    warning_threshold = clock.now() + EXPIRY_WARNING_PERIOD
    expiring_sites = sorted(
        site
        for site, expires_at in coordinator.accounts.get_active_sites().items()
        if expires_at and expires_at < warning_threshold
    )
    if expiring_sites:
        warnings.append(
            f"the credentials of {len(expiring_sites)} sites are near or past expiry, and renew "
            f"only while their agents run: {', '.join(expiring_sites[:_MAX_NAMES_IN_WARNING])}"
        )
    if study_names := list(coordinator.raw_evidence.files_by_study):
        warnings.append(
            "an earlier release stored gradient sketches, from which records can be reconstructed "
            f"(studies: {', '.join(study_names[:_MAX_NAMES_IN_WARNING])}); "
            "run `fedmend study purge-evidence`"
        )
    for study in (runner.study for runner in coordinator.runners.values()):
        sites = sorted(study.joined_sites.intersection(study.state.questioned_sites))
        if sites and not study.is_finished:
            warnings.append(
                f"data question in {study.name} at {', '.join(sites[:_MAX_NAMES_IN_WARNING])}: a "
                "feature is far from other sites' values, as with a wrong unit, so reviews there "
                "are limited; `client_agent check` at the site names the column"
            )
    return warnings + coordinator.certificates.list_warnings(coordinator.addresses)


def _describe_account_problem(coordinator: Coordinator, site: str) -> str:
    """Return why `site` cannot connect, or an empty string."""
    account = coordinator.accounts.find_account(site)
    if account is None or account.role is not Role.SITE:
        return "not invited"
    if (state := get_enrollment_state(account)) is not EnrollmentState.ENROLLED:
        return "not enrolled" if state is EnrollmentState.INVITED else state
    return "" if site in coordinator.connections else coordinator.agent_runs.get_refusal_cause(site)


def _describe_participation(runner: StudyRunner, site: str, *, is_online: bool) -> str:
    """Return why the enrolled `site` is not doing all its part, or an empty string."""
    study = runner.study
    if review_count := _count_unused_reviews(study, site):
        return (
            f"missed the last training, so the model lacks its {review_count:,} reviews; "
            f"`fedmend study restart-stage {study.name}` trains it again"
        )
    if site in study.holds and not study.is_finished:
        return study.holds[site].reason + ("" if is_online else "; offline")
    if (state := study.members.get(site, MembershipState.INVITED)) is MembershipState.DECLINED:
        return runner.decline_reasons.get(site, "declined")
    if is_online and site in runner.decline_reasons and not state.has_left:
        return runner.decline_reasons[site]
    if runner.collector and site in runner.collector.refusals:
        return runner.collector.refusals[site]
    if is_online and site in study.state.full_noise_sites:
        return f"adds its full noise until `client_agent peers {study.name} --trust`"
    return "" if is_online else "offline"


def _count_unused_reviews(study: Study, site: str) -> int:
    """Return the reviews of `site` if `study` completed without it, although it had not left."""
    if study.status is not StudyStatus.COMPLETED or site in study.state.sites:
        return 0
    has_left = study.members.get(site, MembershipState.INVITED).has_left
    offers = () if has_left else study.ledger.offers_by_site.get(site, ())
    return sum(grant.reviewed for grant in offers)


def _get_join_status(runner: StudyRunner) -> WaitStatus:
    study = runner.study
    joined_count, quorum = len(study.joined_sites), study.spec.quorum.sites
    progress = f"waiting for sites to join: {joined_count} so far"
    if joined_count < quorum:
        return WaitStatus(f"{progress}, and {quorum} are needed", _list_joinable_sites(runner))
    return WaitStatus(
        f"{progress}, enough for `fedmend study start`",
        runner.get_invited_sites(),
        study.created_at + study.spec.deadlines.join,
    )


def _list_joinable_sites(runner: StudyRunner) -> list[str]:
    members = runner.study.members
    declined_sites = (site for site, state in members.items() if state is MembershipState.DECLINED)
    return [*sorted(declined_sites), *runner.get_invited_sites()]


def _get_review_status(runner: StudyRunner) -> WaitStatus:
    open_grants = grants.get_blocking_grants(runner.study)
    if not open_grants:
        return WaitStatus("computing", [])
    if any(grant.state is GrantState.PROPOSED for grant in open_grants):
        return WaitStatus("waiting for an operator to approve the grants", [])
    reviewed_count = sum(grant.reviewed for grant in open_grants)
    granted_count = sum(grant.reviews for grant in open_grants)
    return WaitStatus(
        f"waiting for reviews: {reviewed_count:,} of {granted_count:,} done in open grants",
        sorted({grant.site for grant in open_grants}),
        grants.get_next_expiry(runner.study),
    )


def _get_reply_status(runner: StudyRunner, collector: ReplyCollector) -> WaitStatus:
    missing_sites = [site for site in collector.requested_sites if collector.expects_reply(site)]
    awaited_sites = runner.get_awaited_sites() if collector.has_quorum else missing_sites
    if not awaited_sites:
        return WaitStatus("computing", [])
    requested_count = len(collector.requested_sites)
    progress = f"{requested_count - len(missing_sites)} of {requested_count}"
    activity = f"waiting for replies: {progress} are in, {collector.quorum} are needed"
    if is_short_of_privacy_budget(runner):
        activity += "; `fedmend study restart-stage` asks sites for more privacy budget"
    if not collector.has_quorum:  # The deadline is renewed until there is one.
        return WaitStatus(f"{activity}; the study waits until they reply", sorted(awaited_sites))
    return WaitStatus(activity, sorted(awaited_sites), collector.deadline)
