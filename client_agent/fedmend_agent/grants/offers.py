"""Creates the worklist for an offered grant, and reconciles the grant with the coordinator."""

from dataclasses import asdict, replace
from datetime import UTC, datetime

import numpy as np
from pydantic import TypeAdapter
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from fedmend.arrays import Arrays, Bools
from fedmend.data import Dataset
from fedmend.data.patients import index_patients
from fedmend.errors import InvalidError, NotFoundError
from fedmend.seeds import derive_seed
from fedmend.site import output_filter, private_tally, worklist
from fedmend.study.ledger import Grant, GrantState, Tally
from fedmend.study.spec import StudySpec
from fedmend_agent.config import Policy
from fedmend_agent.grants.local_grants import NewCase, add_cases, add_local_grant, find_local_grant
from fedmend_agent.grants.transitions import get_state_to_report, merge_ledger_state
from fedmend_agent.labels import overlay
from fedmend_agent.labels.sample_matching import SampleMatcher
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.privacy.patients import get_patient_keys
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case, CaseStatus, LocalGrant, LocalStudy

OPEN_STATES = [state for state in GrantState if state.is_open]
_STORED_TALLY = TypeAdapter[Tally | None](Tally | None)
_PROGRESS_STEP_COUNT = 4
"""In a private study, the progress of a worklist shorter than its grant is sent in quarters."""


def has_worklist(store: Store, study_uid: str, stage: int) -> bool:
    """Return whether the site has a worklist for the grant of `study_uid` in `stage`."""
    with store.read() as session:
        return find_local_grant(session, study_uid, stage) is not None


def create_worklist(
    store: Store,
    study_uid: str,
    spec: StudySpec,
    grant: Grant,
    dataset: Dataset,
    *,
    held_out: Bools,
    excluded: Bools,
    memory: Arrays,
) -> str:
    """Select and store the cases of `grant`, unless that is done, and return its local name.

    Args:
        store: The site's database.
        study_uid: The coordinator's unique id for the study.
        spec: The study's definition.
        grant: The grant as the coordinator offered it.
        dataset: The site's data for `spec`.
        held_out: (rows,) mask of the rows that only `grant.holdout_reviews` draws from.
        excluded: (rows,) mask of the rows that must not be reviewed.
        memory: The site's memory after the assessment, which holds the ranking of its rows.
    """
    is_private = spec.privacy.adds_noise
    if is_private and not 1 <= grant.stage <= spec.budget.stages:
        raise InvalidError(f"{grant} is refused, as `budget.stages` is {spec.budget.stages}")
    corrected = overlay.get_labels(store, spec, dataset, overlay.get_latest_version(store))
    matcher = SampleMatcher(store, spec, dataset)
    with store.write() as session:
        if existing := find_local_grant(session, study_uid, grant.stage):
            return existing.name
        assigned = _get_assigned_mask(session, spec, matcher, len(dataset))
        eligible = ~(excluded | corrected.reviewed | assigned)
        account = accounts.link_account(session, study_uid, spec) if is_private else None
        patients = None if dataset.patients is None else index_patients(dataset.patients)
        seed = derive_seed(0, "holdout reviews", grant.site)
        if account:
            seed = int.from_bytes(accounts.derive_secret(account.secret, b"holdout reviews")[:7])
        holdout_rows = worklist.select_holdout_rows(eligible & held_out, grant, seed, patients)
        training_rows = worklist.select_rows(
            memory,
            spec.label_task.get_review_classes(corrected.labels),
            eligible & ~held_out,
            grant,
            patients if is_private else None,
        )
        row_indices = np.concatenate([holdout_rows, training_rows]).tolist()
        local_grant = add_local_grant(session, study_uid, spec, grant, len(row_indices))
        local_grant.holdout_size = len(holdout_rows)
        # In a private study, closing an empty worklist at once would reveal that no rows are left.
        if not (row_indices or is_private):
            local_grant.state = GrantState.COMPLETED
        is_tallied = np.ones(len(row_indices), bool)
        if account:
            patient_keys = get_patient_keys(dataset)
            is_tallied[len(holdout_rows) :] = tallies.record_listed_patients(
                session, account.id, [patient_keys[row_index] for row_index in training_rows]
            )
        predicted, format_label = (
            worklist.get_predicted_classes(memory),
            spec.label_task.format_label,
        )
        cases = [
            NewCase(
                number,
                row_index,
                format_label(corrected.labels[row_index]),
                format_label(predicted[row_index]) if predicted[row_index].min() >= 0 else None,
                bool(is_tallied[number - 1]),
            )
            for number, row_index in enumerate(row_indices, 1)
        ]
        add_cases(session, local_grant, dataset, cases)
        return local_grant.name


def reconcile_grant(
    store: Store, study_uid: str, grant: Grant, policy: Policy | None = None
) -> Grant:
    """Merge the coordinator's `grant` into the local one, and return the grant to report.

    The coordinator is authoritative for a grant that it has closed, and the site for any other.
    The result still claims the cases settled before a grant expired, or was seen to be cancelled.
    The tally is computed once, because the difference of two would reveal individual answers.
    Without noise, it is withheld if it covers fewer than `policy.min_rows` cases.
    """
    with store.write() as session:
        local_grant = find_local_grant(session, study_uid, grant.stage)
        if local_grant is None:
            raise NotFoundError(f"{grant} has no worklist at this site")
        if grant.state is not GrantState.CANCELLED:
            local_grant.deadline = grant.deadline
        elif local_grant.state is not GrantState.CANCELLED:
            local_grant.deadline = datetime.now(UTC)  # Until now, readers could not have known.
        reviewed_count = _merge_progress(local_grant, grant)
        merge_ledger_state(local_grant, grant.state, reviewed_count=reviewed_count)
        is_cut_short = grant.state in (GrantState.EXPIRED, GrantState.CANCELLED)
        if is_cut_short and local_grant.deadline and not grant.tally:
            on_time_count = _count_settled_before_deadline(session, local_grant)
            if (claimed_count := _convert_to_progress(local_grant, on_time_count)) > grant.reviewed:
                return replace(grant, reviewed=claimed_count)  # The tally needs the final count.
        state = get_state_to_report(local_grant, grant.state)
        report = replace(grant, state=state, reviewed=reviewed_count)
        if not local_grant.state.is_open and not local_grant.tallied:
            tally = _compute_tally(session, local_grant, report, policy or Policy())
            local_grant.tally, local_grant.tallied = asdict(tally) if tally else None, True
        tally = _STORED_TALLY.validate_python(local_grant.tally)
        if tally and tally.noisy_counts:  # The ledger may have closed it with fewer reviews.
            max_changed = max(reviewed_count - grant.holdout_reviews, 0)
            tally = replace(tally, changed=min(tally.changed, max_changed))
        return replace(report, tally=grant.tally or tally)


def _hides_case_count(local_grant: LocalGrant) -> bool:
    """Return whether the study is private and exact progress would reveal the rows left."""
    return local_grant.size < local_grant.reviews and local_grant.study.spec.privacy.adds_noise


def _convert_to_progress(local_grant: LocalGrant, settled_count: int) -> int:
    """Return the reviews to report for `settled_count` cases."""
    if not settled_count or not _hides_case_count(local_grant):
        return settled_count
    step_count = _PROGRESS_STEP_COUNT * settled_count // local_grant.size
    return local_grant.reviews * step_count // _PROGRESS_STEP_COUNT


def _merge_progress(local_grant: LocalGrant, grant: Grant) -> int:
    """Update `local_grant` from the coordinator's count, and return the reviews to report."""
    if _hides_case_count(local_grant):
        # `charged` counts cases. If the coordinator could set it, the result would reveal `size`.
        progress = _convert_to_progress(local_grant, local_grant.charged)
        return max(progress, grant.reviewed) if grant.state.is_open else grant.reviewed
    if grant.state.is_open:
        # An undo can lower the local count, but a reported review is never refunded.
        local_grant.charged = max(local_grant.charged, grant.reviewed)
    elif grant.reviewed != local_grant.charged:
        # An existing tally covers other cases than those that were charged.
        local_grant.charged, local_grant.tally = grant.reviewed, None
    return local_grant.charged


def _count_settled_before_deadline(session: Session, grant: LocalGrant) -> int:
    query = select(func.count()).where(Case.grant == grant.name, Case.settled_at <= grant.deadline)
    return session.execute(query).scalar_one()


def _compute_tally(
    session: Session, local_grant: LocalGrant, report: Grant, policy: Policy
) -> Tally | None:
    """Count the changes among the charged cases, except held-out rows and "cannot tell"."""
    spec = local_grant.study.spec
    query = (
        select(Case.number, Case.old, Case.verdict, Case.is_tallied)
        .where(Case.grant == local_grant.name, Case.status == CaseStatus.SETTLED)
        .order_by(Case.settled_at, Case.number)
    )
    # With noise, whether a case counts must not depend on when other cases were settled.
    if not spec.privacy.adds_noise:
        query = query.limit(local_grant.charged)
    cases = [
        case
        for case in session.execute(query)
        if case.is_tallied and case.verdict is not None and case.number > local_grant.holdout_size
    ]
    last_random_number = local_grant.holdout_size + local_grant.random_slice
    task = spec.label_task
    old_labels, new_labels = (
        np.array([task.parse_label(text) for text in texts], np.int64).reshape(
            -1, *task.label_shape
        )
        for texts in ([case.old for case in cases], [case.verdict for case in cases])
    )
    labels = task.get_review_classes(old_labels)
    is_random = np.array([case.number <= last_random_number for case in cases], bool)
    if spec.privacy.adds_noise:
        is_changed = task.find_changed_rows(old_labels, new_labels)
        counts = private_tally.count_first_reviews(report, labels, is_changed, is_random)
        return tallies.release_tally(session, local_grant, report, counts, policy)
    tally = worklist.count_changes(
        report, labels, task.find_changes(old_labels, new_labels), is_random
    )
    return output_filter.filter_tally(len(cases), tally, policy.min_rows)


def _get_assigned_mask(
    session: Session, spec: StudySpec, matcher: SampleMatcher, row_count: int
) -> Bools:
    """Return a (rows,) mask of the rows on an open worklist or settled as "cannot tell"."""
    is_cannot_tell = (Case.status == CaseStatus.SETTLED) & Case.verdict.is_(None)
    cases = session.execute(
        select(Case.sample, Case.digest, LocalGrant.study_id)
        .select_from(Case)
        .join(LocalGrant)
        .join(LocalStudy)
        .where(LocalStudy.question == overlay.get_question_key(spec))
        .where(LocalGrant.state.in_(OPEN_STATES) | is_cannot_tell)
    ).all()
    assigned = np.zeros(row_count, dtype=bool)
    for sample, digest, study_uid in cases:
        if (row_index := matcher.find_row_index(sample, digest, study_uid)) is not None:
            assigned[row_index] = True
    return assigned
