"""Tallies in a private study. A patient counts in at most one, so all together are paid once."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.arrays import Bools, Ints
from fedmend.privacy.ledger import BudgetExhaustedError
from fedmend.privacy.noise import NoiseSource
from fedmend.privacy.plan import PrivacyPlan
from fedmend.site import private_tally
from fedmend.study.ledger import Grant, Tally
from fedmend.study.spec import StudySpec
from fedmend_agent.config import Policy
from fedmend_agent.privacy import accounts
from fedmend_agent.store.database import get_driver_connection
from fedmend_agent.store.privacy import ListedPatient
from fedmend_agent.store.tables import LocalGrant


def get_tally_cost(spec: StudySpec) -> float:
    """Return the μ² of all tallies of the private study `spec`."""
    return accounts.get_limit(spec) * _build_plan(spec).tally_mechanism.budget_fraction


def record_listed_patients(session: Session, account_id: int, patients: Sequence[str]) -> Bools:
    """Record the `patients` of a new worklist, and mask the first case of each in the account."""
    earlier = session.scalars(select(ListedPatient.patient).filter_by(account=account_id)).all()
    index_by_patient = {patient: index for index, patient in enumerate([*earlier, *patients])}
    is_first = private_tally.find_first_reviews(
        *(
            np.array([index_by_patient[patient] for patient in group], np.int64)
            for group in (patients, earlier)
        )
    )
    session.add_all(
        ListedPatient(account=account_id, patient=patient)
        for patient in compress(patients, is_first)
    )
    return is_first


def release_tally(
    session: Session, local_grant: LocalGrant, report: Grant, counts: Ints, policy: Policy
) -> Tally | None:
    """Charge for a tally of `counts` and return it with noise, or None if it cannot be paid for.

    `report` is the closed grant as the coordinator will see it.
    """
    spec = local_grant.study.spec
    if not report.reviewed or not (tally_cost := get_tally_cost(spec)):
        return None
    account = accounts.link_account(session, local_grant.study_id, spec)
    if account.withholds_tallies:
        return None
    connection = get_driver_connection(session)
    spending, split_digest = accounts.load_spending(connection, account.id)
    try:
        accounts.save_spending(
            connection, account.id, spending.add_tally(tally_cost), split_digest, spec, policy
        )
    except BudgetExhaustedError:
        return None
    secret = accounts.derive_secret(account.secret, f"tally/{local_grant.name}".encode())
    noise = NoiseSource({report.site: secret})
    return private_tally.release_tally(report, counts, _build_plan(spec), noise)


def _build_plan(spec: StudySpec) -> PrivacyPlan:
    return PrivacyPlan(spec, has_evidence=False)  # Evidence does not change the tallies' fraction.
