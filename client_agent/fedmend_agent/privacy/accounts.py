"""Opens the account that a private study draws on, and updates its balance.

The coordinator chooses a study's uid, so an account belongs to the study's name, and only the
site can cause a second one. Balances change in every round, so they use plain SQL.
"""

import math
import secrets
import sqlite3
from dataclasses import astuple
from datetime import UTC, datetime

from blake3 import blake3
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from fedmend.privacy.accounting import compute_mu
from fedmend.privacy.ledger import BudgetExhaustedError, Spending, is_within_limit
from fedmend.privacy.noise import SECRET_BYTES
from fedmend.study.spec import StudySpec
from fedmend_agent.config import POLICY_DELTA, Policy
from fedmend_agent.store.privacy import AccountLink, PrivacyAccount

_SELECT_SPENDING_SQL = """
SELECT training, holdout, tally, split_digest FROM privacy_accounts WHERE id = ?
"""
_SELECT_EXTRA_LIMIT_SQL = "SELECT extra_limit FROM privacy_accounts WHERE id = ?"
_UPDATE_SPENDING_SQL = """
UPDATE privacy_accounts SET training = ?, holdout = ?, tally = ?, split_digest = ? WHERE id = ?
"""
# A patient may be held out in one study and trained on in another, so the larger pools add up.
_SUM_OTHER_ACCOUNTS_SQL = """
SELECT total(max(training + tally, holdout)) FROM privacy_accounts WHERE id != ?
"""


def create_account(
    session: Session, spec: StudySpec, secret: bytes | None = None
) -> PrivacyAccount:
    """Add an unspent account for `spec`. Pass a `secret` only to reproduce a simulated run."""
    account = PrivacyAccount(
        name=spec.name,
        definition=spec.to_toml(),
        secret=secret or secrets.token_bytes(SECRET_BYTES),
        opened_at=datetime.now(UTC),
    )
    session.add(account)
    session.flush()
    return account


def find_linked_account(session: Session, study_uid: str) -> PrivacyAccount | None:
    """Return the account of `study_uid`, or None if it has not joined one."""
    return session.scalar(select(PrivacyAccount).join(AccountLink).filter_by(study=study_uid))


def find_latest_account(session: Session, study_name: str) -> PrivacyAccount | None:
    """Return the newest account of `study_name` that is not closed, or None."""
    query = select(PrivacyAccount).filter_by(name=study_name, is_closed=False)
    return session.scalar(query.order_by(PrivacyAccount.id.desc()).limit(1))


def link_account(
    session: Session, study_uid: str, spec: StudySpec, *, is_approved: bool = False
) -> PrivacyAccount:
    """Return the account of `study_uid`, first linking it to a shared or new one if it has none."""
    if account := find_linked_account(session, study_uid):
        return account
    account = find_latest_account(session, spec.name)
    if not account or not can_share_account(account, spec, is_approved=is_approved):
        account = create_account(session, spec)
    account.definition = spec.to_toml()
    session.add(AccountLink(study=study_uid, account=account.id))
    session.flush()
    return account


def unlink_foreign_account(session: Session, study_uid: str, spec: StudySpec) -> None:
    """Before `study_uid` is first joined, drop its link unless `spec` may draw on that account.

    Such a link comes from a recovery, and so from the coordinator, which must not create a budget.
    """
    account = find_linked_account(session, study_uid)
    is_latest = account is find_latest_account(session, spec.name)
    if account and not (is_latest and parse_spec(account) == spec):
        session.execute(delete(AccountLink).filter_by(study=study_uid))


def can_share_account(account: PrivacyAccount, spec: StudySpec, *, is_approved: bool) -> bool:
    """Return whether a new study of `spec` draws on `account`, the latest of its name.

    A changed study file gets a new account only if `is_approved`: the site consented to `spec`
    itself, and not only to its name.
    """
    return not account.is_superseded and not (is_approved and parse_spec(account) != spec)


def parse_spec(account: PrivacyAccount) -> StudySpec:
    """Return the study that joined `account` last."""
    return StudySpec.from_definition(account.definition, f"the privacy ledger of {account.name}")


def get_spending(account: PrivacyAccount) -> Spending:
    """Return the spending of `account` as it was loaded."""
    return Spending(account.training, account.holdout, account.tally)


def set_spending(account: PrivacyAccount, spending: Spending) -> None:
    """Replace the spending of `account`, whatever its limit."""
    account.training, account.holdout, account.tally = astuple(spending)


def get_spent_fraction(account: PrivacyAccount) -> float:
    """Return the spending of `account` over its study file's μ². Only a rerun can exceed 1."""
    limit = get_limit(parse_spec(account))
    return min(get_spending(account).total, limit + account.extra_limit) / limit


def get_limit(spec: StudySpec) -> float:
    """Return the μ² that the private study `spec` may spend."""
    return compute_mu(spec.privacy.epsilon, spec.privacy.delta) ** 2


def load_limit(connection: sqlite3.Connection, account_id: int, spec: StudySpec) -> float:
    """Return the μ² that `account_id` may spend: that of `spec`, and of any approved rerun."""
    (extra_limit,) = connection.execute(_SELECT_EXTRA_LIMIT_SQL, (account_id,)).fetchone()
    return get_limit(spec) + float(extra_limit)


def derive_secret(account_secret: bytes, context: bytes) -> bytes:
    """Return a noise secret that is independent of those for any other `context`."""
    return blake3(context, key=account_secret).digest(SECRET_BYTES)


def load_spending(connection: sqlite3.Connection, account_id: int) -> tuple[Spending, bytes]:
    """Return the spending and the `split_digest` of `account_id`."""
    *amounts, split_digest = connection.execute(_SELECT_SPENDING_SQL, (account_id,)).fetchone()
    return Spending(*amounts), split_digest


def save_spending(
    connection: sqlite3.Connection,
    account_id: int,
    spending: Spending,
    split_digest: bytes,
    spec: StudySpec,
    policy: Policy,
) -> None:
    """Store `spending`, or raise BudgetExhaustedError if `spec` or `policy` does not allow it.

    Call this in the write transaction that read the previous value.
    """
    if not is_within_limit(spending.total, limit := load_limit(connection, account_id, spec)):
        raise BudgetExhaustedError(
            f"it would bring the study to {spending.total / limit:.1%} of its privacy budget"
        )
    check_total_limit(connection, account_id, spending.total, policy)
    connection.execute(_UPDATE_SPENDING_SQL, (*astuple(spending), split_digest, account_id))


def check_total_limit(
    connection: sqlite3.Connection, account_id: int, amount: float, policy: Policy
) -> None:
    """Raise BudgetExhaustedError unless `policy` lets `account_id` spend `amount` in all."""
    if math.isinf(policy.max_total_epsilon):
        return
    (other_amount,) = connection.execute(_SUM_OTHER_ACCOUNTS_SQL, (account_id,)).fetchone()
    total_limit = compute_mu(policy.max_total_epsilon, POLICY_DELTA) ** 2
    if not is_within_limit(other_amount + amount, total_limit):
        raise BudgetExhaustedError(
            f"it would take the total of all studies above `policy.max_total_epsilon`, which is "
            f"{policy.max_total_epsilon:g}; see `client_agent privacy`"
        )
