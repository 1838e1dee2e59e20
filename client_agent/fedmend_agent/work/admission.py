"""Decides whether the site joins a study: by its policy, its approval and its privacy budget."""

import logging

from sqlalchemy.orm import Session

from fedmend.engine.components import StudyComponents
from fedmend.privacy.ledger import BudgetExhaustedError
from fedmend.study.spec import StudySpec
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.config import Policy, SiteConfig
from fedmend_agent.privacy import accounts, reruns
from fedmend_agent.privacy.replies import ReplyLedger
from fedmend_agent.store.outbound import Participation
from fedmend_agent.work import approval, policy
from fedmend_agent.work.agent_context import AgentContext
from fedmend_agent.work.refusal import RefusalError, refuse_on_error

log = logging.getLogger(__name__)


def load_allowing_config(context: AgentContext, study_uid: str, spec: StudySpec) -> SiteConfig:
    """Read site.toml, or raise RefusalError unless `spec` is allowed and approved."""
    site_directory = context.site_directory
    with refuse_on_error(Refusal.POLICY):
        config = site_directory.load_config()
    policy.check_study(config.policy, spec)
    policy.check_encoder(site_directory.get_encoder_store(), spec)
    with context.store.read() as session:
        if session.get(Participation, study_uid):
            return config  # `record_consent` checks that the study file has not changed.
    with refuse_on_error(Refusal.POLICY):
        # `approve`, `check` and `accept` read the offer until the site joins.
        if site_directory.offered_studies.load_spec(spec.name) != spec:
            site_directory.offered_studies.save_spec(spec)
        problem = approval.describe_missing_approval(site_directory, config, spec)
    if problem:
        raise RefusalError(
            Refusal.NOT_APPROVED,
            f"{problem}; to inspect and approve it, run `client_agent approve {spec.name}`",
        )
    return config


def join_study(
    context: AgentContext,
    study_uid: str,
    components: StudyComponents,
    site_policy: Policy,
    rerun_count: int,
) -> ReplyLedger | None:
    """Record the site's consent, and return the study's ledger, or None if it adds no noise.

    Raises RefusalError if the budget cannot cover a new study, or a new one of `rerun_count`.
    """
    spec, ledger = components.spec, None
    with context.store.write() as session:
        if not session.get(Participation, study_uid):
            accounts.unlink_foreign_account(session, study_uid, spec)
        participation = policy.record_consent(session, study_uid, spec)
        if spec.privacy.adds_noise:
            ledger = _open_ledger(session, context.site_name, study_uid, components, site_policy)
            account = accounts.link_account(session, study_uid, spec)
            if rerun_count > participation.rerun_count and reruns.needs_approval(
                account, components
            ):
                raise RefusalError(
                    Refusal.RERUN_NOT_APPROVED,
                    "training the last stage again needs more privacy budget than is left; to see "
                    f"and approve the cost, run `client_agent approve {spec.name} --rerun`",
                )
        participation.rerun_count, participation.has_ended = rerun_count, False
    context.site_directory.offered_studies.delete_spec(spec.name)
    return ledger


def _open_ledger(
    session: Session,
    site_name: str,
    study_uid: str,
    components: StudyComponents,
    site_policy: Policy,
) -> ReplyLedger:
    """Link the study to its privacy account. Refuse a new one that the budget cannot cover."""
    spec = components.spec
    is_new = not accounts.find_linked_account(session, study_uid)
    account = accounts.link_account(
        session, study_uid, spec, is_approved=site_policy.studies is None
    )
    ledger = ReplyLedger(site_name, components, account)
    hint = f"`client_agent approve {spec.name} --renew` allows a new study a new budget"
    try:
        noise_scale = ledger.check_new_study(session, site_policy) if is_new else 1
    except BudgetExhaustedError as error:
        message = f"{error}; {hint}" if account.training else str(error)
        raise RefusalError(Refusal.BUDGET_SPENT, message) from None
    if noise_scale > 1:
        log.warning(
            "%s: an earlier study of this name used part of the privacy budget, so this one "
            "gets %.2f times the planned noise; %s",
            spec.name,
            noise_scale,
            hint,
        )
    return ledger
