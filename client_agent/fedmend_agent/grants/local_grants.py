"""Stores a grant and its cases, under a name and a code that identify it at the site."""

import hashlib
import itertools
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from fedmend.data import Dataset
from fedmend.study.ledger import Grant
from fedmend.study.spec import StudySpec
from fedmend_agent.labels import overlay
from fedmend_agent.labels.sample_matching import record_case_features
from fedmend_agent.store.tables import Case, LocalGrant, LocalStudy

_NONCE_LENGTH = 8
"""The random hex digits of a code. The codes of release 0.1.0 end after them."""


class NewCase(NamedTuple):
    """A case for the row `row_index` of a dataset. The other fields are columns of `Case`."""

    number: int
    row_index: int
    old: str
    guess: str | None = None
    is_tallied: bool = False


def find_local_grant(session: Session, study_uid: str, stage: int) -> LocalGrant | None:
    """Return the site's record of the grant of `study_uid` in `stage`, or None."""
    return session.scalar(select(LocalGrant).filter_by(study_id=study_uid, stage=stage))


def add_local_grant(
    session: Session, study_uid: str, spec: StudySpec, grant: Grant, case_count: int
) -> LocalGrant:
    """Store `grant` as offered, with no cases yet, and return the record."""
    base_name = f"{spec.name}-{grant.stage}"
    names = itertools.chain([base_name], (f"{base_name}.{suffix}" for suffix in itertools.count(2)))
    name = next(name for name in names if session.get(LocalGrant, name) is None)
    study = LocalStudy(id=study_uid, toml=spec.to_toml(), question=overlay.get_question_key(spec))
    local_grant = LocalGrant(
        name=name,
        code=f"{name}~{secrets.token_hex(_NONCE_LENGTH // 2)}{_hash_grant(study_uid, grant)}",
        study=session.merge(study),
        stage=grant.stage,
        reviews=grant.reviews,
        random_slice=grant.random_slice,
        reason=grant.reason,
        offered_at=datetime.now(UTC),
        deadline=grant.deadline,
        size=case_count,
    )
    session.add(local_grant)
    session.flush()
    return local_grant


def add_cases(
    session: Session, local_grant: LocalGrant, dataset: Dataset, cases: Sequence[NewCase]
) -> None:
    """Add `cases`, which are rows of `dataset`, to the worklist of `local_grant`."""
    rows = [
        {
            "grant": local_grant.name,
            "number": case.number,
            "sample": dataset.ids[case.row_index],
            "digest": dataset.compute_row_digest(case.row_index),
            "old": case.old,
            "guess": case.guess,
            "is_tallied": case.is_tallied,
        }
        for case in cases
    ]
    if rows:
        session.execute(insert(Case).execution_options(render_nulls=True), rows)
    row_indices = (case.row_index for case in cases)
    record_case_features(session, local_grant.study.spec, dataset, row_indices)


def is_code_of_grant(code: str, study_uid: str, study_name: str, grant: Grant) -> bool:
    """Return whether `code` was made for `grant`, without the site's record of that grant.

    A code of release 0.1.0 identifies only the study's name and the stage, and not the site.
    """
    name, _, suffix = code.lower().rpartition("~")
    if grant_hash := suffix[_NONCE_LENGTH:]:
        return grant_hash == _hash_grant(study_uid, grant)
    return f"{study_name}-{grant.stage}" in (name, name.rpartition(".")[0])


def _hash_grant(study_uid: str, grant: Grant) -> str:
    return hashlib.sha256(f"{study_uid}/{grant.stage}/{grant.site}".encode()).hexdigest()[:6]
