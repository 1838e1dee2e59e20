"""Raises the privacy ledger to what the coordinator has received. It is never lowered."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from fedmend.privacy.ledger import Spending
from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend_agent.grants.local_grants import find_local_grant
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.store.privacy import AccountLink, PrivacyAccount


def recover_spending(
    session: Session,
    study_uid: str,
    spec: StudySpec,
    spent_fraction: float,
    grants: Sequence[Grant],
    *,
    is_active: bool,
) -> None:
    """Charge the account of the private study `study_uid` for all that a lost directory sent.

    `spent_fraction` is that of the last reply, and so of the larger pool of patients. Both pools
    are charged with it. `grants` are the site's, as the coordinator has them.
    """
    for account in _select_accounts(session, study_uid, spec, is_active):
        _raise_spending(account, spec, spent_fraction, grants)
        if any(
            grant.tally and not find_local_grant(session, study_uid, grant.stage)
            for grant in grants
        ):
            account.withholds_tallies = True


def _select_accounts(
    session: Session, study_uid: str, spec: StudySpec, is_active: bool
) -> list[PrivacyAccount]:
    """Return the accounts to charge. An unknown uid gets its own, but no second budget."""
    if account := accounts.find_linked_account(session, study_uid):
        return [account]
    latest = accounts.find_latest_account(session, spec.name)
    account = accounts.create_account(session, spec)
    account.is_closed = latest is not None
    session.add(AccountLink(study=study_uid, account=account.id))
    # Nothing says whether the study had a new budget or shared `latest`, on which it will go on.
    return [account, latest] if latest and is_active and not latest.is_superseded else [account]


def _raise_spending(
    account: PrivacyAccount, spec: StudySpec, spent_fraction: float, grants: Sequence[Grant]
) -> None:
    known, limit = accounts.get_spending(account), accounts.get_limit(spec)
    amount = spent_fraction * limit
    tallied_stages = [grant.stage for grant in grants if grant.tally]
    tally = tallies.get_tally_cost(spec) if tallied_stages else known.tally
    # A later grant shows that a reply followed the first tally, and so that `amount` includes it.
    includes_tally = known.tally or any(
        grant.stage > stage for grant in grants for stage in tallied_stages
    )
    training = amount - tally if includes_tally else min(amount, max(amount, limit) - tally)
    accounts.set_spending(
        account,
        Spending(
            max(known.training, training), max(known.holdout, amount), max(known.tally, tally)
        ),
    )
