"""The effect on a study of a site's Join, Refusal and GrantsReported messages."""

from fedmend.v1.site_pb2 import GrantsReported, Refusal
from fedmend_server import clock
from fedmend_server.domain import lifecycle, membership, restoration
from fedmend_server.domain.study import Study, StudyChange
from fedmend_server.studies.runner import StudyRunner

_ACCEPT_REMEDY = "it must put its file back, or run `client_agent accept`"
_REFUSAL_REASONS = {
    Refusal.POLICY: "its policy does not allow this",
    Refusal.DATA: "its data is missing, or does not fit the study",
    Refusal.TOO_FEW_ROWS: "it has too few rows",
    Refusal.UNSUPPORTED: "it lacks the model, learner or selector",
    Refusal.REPEATED_WEIGHTS: "it has answered at these weights before; restart the stage",
    Refusal.NOT_APPROVED: "it has yet to run `client_agent approve`",
    Refusal.EPSILON_TOO_HIGH: "its `policy.max_epsilon` requires more noise than the study adds",
    Refusal.BUDGET_SPENT: "too little of its privacy budget is left; see `client_agent privacy`",
    Refusal.DATA_SHRANK: f"its data has shrunk; {_ACCEPT_REMEDY}",
    Refusal.CORRECTIONS_UNMATCHED: f"its corrections no longer match its data; {_ACCEPT_REMEDY}",
    Refusal.RECOVERING: "it lost its directory, and has yet to finish `client_agent recover`",
    Refusal.RERUN_NOT_APPROVED: "it has yet to run `client_agent approve {study} --rerun`",
}
_NO_NOISE_REASON = (
    "it does not allow a study without noise; "
    "it can set `max_epsilon = inf` under `[policy]` in its site.toml"
)
_DEFAULT_REFUSAL_REASON = "its computation failed; see its own log"
_HOLD_REASONS = (
    Refusal.DATA_SHRANK,
    Refusal.CORRECTIONS_UNMATCHED,
    Refusal.RECOVERING,
    Refusal.RERUN_NOT_APPROVED,
)
_DATA_REASONS = (Refusal.DATA, Refusal.TOO_FEW_ROWS)
"""These hold a study once the site has taken part, since its data must have changed."""
_PENDING_REASONS = (Refusal.NOT_APPROVED, Refusal.EPSILON_TOO_HIGH, *_HOLD_REASONS)
"""The refusals that await a decision at the site."""
_MAX_RESEEDS_PER_STAGE = 3
"""Bounds the restarts that a site can cause by claiming that weights are repeated."""


async def handle_join(runner: StudyRunner, site: str) -> None:
    """Make `site` a member of the study of `runner`, and end its hold if it has one."""
    if site not in runner.study.joined_sites or site in runner.study.holds:
        await runner.apply_rule(lambda study: membership.join_study(study, site, clock.now()))
    runner.decline_reasons.pop(site, None)


async def handle_refusal(runner: StudyRunner, site: str, refusal: Refusal) -> None:
    """Record that `site` refuses one task if `refusal` has a serial, and else the whole study."""
    study, reason = runner.study, _REFUSAL_REASONS.get(refusal.reason, _DEFAULT_REFUSAL_REASON)
    if refusal.reason == Refusal.EPSILON_TOO_HIGH and not study.spec.privacy.adds_noise:
        reason = _NO_NOISE_REASON
    reason = reason.format(study=study.name)
    if refusal.HasField("serial"):
        if refusal.reason == Refusal.REPEATED_WEIGHTS:
            await _reseed_stage(runner, site, refusal.serial)
        runner.record_refusal(site, refusal.serial, reason)
    elif _is_hold(study, site, refusal):
        await runner.apply_rule(
            lambda study: membership.hold_study(study, site, reason, clock.now())
        )
    else:
        runner.decline_reasons[site] = reason
        if refusal.reason not in _PENDING_REASONS:
            await runner.apply_rule(lambda study: membership.decline_study(study, site, reason))


async def handle_grants_reported(runner: StudyRunner, site: str, message: GrantsReported) -> None:
    """Record the privacy spending of `site`, and stop waiting for its receipts."""
    runner.record_spending(site, message.budget_spent)

    def reconcile_site(study: Study) -> StudyChange:
        study = lifecycle.record_privacy_spent(study, runner.reported_spending)
        return restoration.reconcile_site(study, site)

    if site in runner.study.unreconciled_sites:
        await runner.apply_rule(reconcile_site)


def is_short_of_privacy_budget(runner: StudyRunner) -> bool:
    """Return whether a site has refused a step of the last stage because its budget is spent."""
    is_last_stage = runner.study.state.stage > runner.study.spec.budget.stages
    refusals = runner.collector.refusals if runner.collector and is_last_stage else {}
    return _REFUSAL_REASONS[Refusal.BUDGET_SPENT] in refusals.values()


def _is_hold(study: Study, site: str, refusal: Refusal) -> bool:
    has_taken_part = site in study.state.sites or site in study.ledger.offers_by_site
    return site in study.joined_sites and (
        refusal.reason in _HOLD_REASONS or (refusal.reason in _DATA_REASONS and has_taken_part)
    )


async def _reseed_stage(runner: StudyRunner, site: str, serial: int) -> None:
    """Restart the stage with a new seed, so that it need not go on without `site`.

    With noise no site refuses repeated weights, and a restart would spend privacy budget.
    """
    stage, collector = runner.study.state.stage, runner.collector
    if (
        not runner.study.spec.privacy.adds_noise
        and collector
        and collector.serial == serial
        and collector.expects_reply(site)
        and runner.reseed_counts[stage] < _MAX_RESEEDS_PER_STAGE
    ):
        runner.reseed_counts[stage] += 1
        await runner.apply_rule(lambda study: lifecycle.reseed_stage(study, site, serial))
