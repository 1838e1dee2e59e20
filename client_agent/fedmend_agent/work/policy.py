"""Enforces the site's policy on studies and probes. A violation raises RefusalError."""

import hashlib
import math
from datetime import UTC, datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.engine.components import StudyComponents
from fedmend.models.encoders.store import EncoderStore
from fedmend.privacy.accounting import compute_epsilon, compute_mu
from fedmend.study.spec import PrivacySpec, StudySpec
from fedmend.study.tasks import Task
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.config import POLICY_DELTA, Policy
from fedmend_agent.store.outbound import AnsweredProbe, Participation
from fedmend_agent.work.model_candidates import get_candidate_kinds, resolve_candidates
from fedmend_agent.work.refusal import RefusalError, TaskRefusalError


def check_study(policy: Policy, spec: StudySpec) -> None:
    """Check `spec` against `policy.models`, `policy.studies` if it is set, and the ε limits."""
    for kind in get_candidate_kinds(spec):
        if kind not in policy.models:
            cause = ', which `model.kind` = "auto" may choose' if spec.model.kind != kind else ""
            raise RefusalError(Refusal.POLICY, f"`policy.models` does not list {kind!r}{cause}")
    if policy.studies is not None and not {"*", spec.name} & {*policy.studies}:
        raise RefusalError(Refusal.POLICY, f"`policy.studies` does not list {spec.name!r}")
    check_noise(policy, spec.privacy)


def check_encoder(store: EncoderStore, spec: StudySpec) -> None:
    """Check that the site may fetch the encoder of `spec`, or has a copy. No request is made."""
    for encoder in filter(None, (spec.data.encoder, spec.model.encoder)):
        if not store.permits(encoder):
            remedy = "list it in `policy.encoders`, or " if encoder.revision else ""
            raise RefusalError(
                Refusal.POLICY,
                f"the site may not fetch the encoder {encoder.name!r} and has no copy with the "
                f"digest {encoder.digest[:12]}; in site.toml, {remedy}add a copy to `encoders`",
            )


def check_noise(policy: Policy, privacy: PrivacySpec) -> None:
    """Check that `privacy` gives at least the noise that `policy.max_epsilon` requires."""
    if not privacy.adds_noise:
        keys = ("max_epsilon", "max_total_epsilon")
        if lines := [f"`{key} = inf`" for key in keys if math.isfinite(getattr(policy, key))]:
            raise RefusalError(
                Refusal.EPSILON_TOO_HIGH,
                "the study adds no noise, so records may be reconstructed from what it sends; "
                f"to allow that, set {' and '.join(lines)} under `[policy]` in site.toml",
            )
        return
    epsilon, description = privacy.epsilon, f"its `privacy.epsilon` is {privacy.epsilon:g}"
    if privacy.delta > POLICY_DELTA and math.isfinite(policy.max_epsilon):
        epsilon = compute_epsilon(compute_mu(privacy.epsilon, privacy.delta), POLICY_DELTA)
        description += (
            f" at delta {privacy.delta:g}, which is {epsilon:.2f} at delta {POLICY_DELTA:g}"
        )
    if epsilon > policy.max_epsilon:
        raise RefusalError(
            Refusal.EPSILON_TOO_HIGH,
            f"{description}; `policy.max_epsilon` is {policy.max_epsilon:g}",
        )


def check_model_size(policy: Policy, components: StudyComponents) -> None:
    """Check each candidate model against `policy.max_weights`."""
    weight_count = max(model.network.weight_count for model in resolve_candidates(components))
    if weight_count > policy.max_weights:
        raise RefusalError(
            Refusal.POLICY,
            f"its model has {weight_count:,} weights; "
            f"`policy.max_weights` is {policy.max_weights:,}",
        )


def check_row_count(policy: Policy, training_row_count: int) -> None:
    """Check `training_row_count` against `policy.min_rows`."""
    if training_row_count < policy.min_rows:
        raise RefusalError(
            Refusal.TOO_FEW_ROWS,
            f"it would train on {training_row_count} rows; `policy.min_rows` is {policy.min_rows}",
        )


def record_consent(session: Session, study_uid: str, spec: StudySpec) -> Participation:
    """Record that the site joined `study_uid`, or refuse if it joined under another `spec`."""
    if not (participation := session.get(Participation, study_uid)):
        participation = Participation(
            study=study_uid,
            name=spec.name,
            definition=spec.to_toml(),
            joined_at=datetime.now(UTC),
            rerun_count=0,
        )
        session.add(participation)
    elif StudySpec.from_definition(participation.definition, "the study as joined") != spec:
        raise RefusalError(Refusal.POLICY, "its study file has changed since this site joined")
    return participation


def record_probes(session: Session, policy: Policy, study_uid: str, task: Task) -> None:
    """Record the probes of `task`, or refuse it if its stage would exceed `max_probes`.

    A probe is identified by its seed and its indices, so only an exact repeat is not counted.
    """
    requested = {
        hashlib.sha256(seed.tobytes() + indices.tobytes()).digest()
        for seed, indices in zip(task.arrays["seeds"], task.arrays["indices"], strict=True)
    }
    query = select(AnsweredProbe.digest).filter_by(study=study_uid, stage=task.stage)
    answered = set(session.scalars(query))
    if (probe_count := len(requested | answered)) > policy.max_probes:
        raise TaskRefusalError(
            Refusal.POLICY,
            f"it makes {probe_count} probes in one stage; "
            f"`policy.max_probes` is {policy.max_probes}",
        )
    session.add_all(
        AnsweredProbe(study=study_uid, stage=task.stage, digest=digest)
        for digest in requested - answered
    )
