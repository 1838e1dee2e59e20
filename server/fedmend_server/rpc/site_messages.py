"""Conversion of the coordinator's state to the messages that sites receive."""

from dataclasses import asdict

from fedmend.privacy.accounting import compute_mu
from fedmend.study.spec import PrivacySpec
from fedmend.study.tasks import Fields
from fedmend.v1 import fields_pb2, site_pb2
from fedmend.wire.grants import encode_grant
from fedmend.wire.times import to_timestamp
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain.accounts import Account
from fedmend_server.domain.receipts import compute_receipt
from fedmend_server.domain.study import Study


def encode_membership(coordinator: Coordinator, account: Account) -> site_pb2.Membership:
    """Encode the addresses, CA certificates, credential expiry and last run of `account`."""
    return site_pb2.Membership(
        site=account.name,
        addresses=coordinator.addresses,
        authorities=coordinator.certificates.current.authorities,
        credential_expire_time=to_timestamp(account.credential_expires_at),
        last_run=encode_last_run(coordinator, account.name),
    )


def encode_last_run(coordinator: Coordinator, site: str) -> site_pb2.AgentRun | None:
    """Encode the last agent run of `site`, if it has one."""
    run = coordinator.agent_runs.get_last_run(site)
    return site_pb2.AgentRun(**asdict(run)) if run else None


def encode_notice(study: Study, site: str) -> site_pb2.StudyNotice:
    """Encode what `site` may know of `study`."""
    states = site_pb2.StudyNotice.State
    offers = study.ledger.offers_by_site.get(site, [])
    return site_pb2.StudyNotice(
        name=study.name,
        uid=study.id,
        definition=study.spec.to_toml(),
        state=states.ENDED if study.has_ended_for(site) else states.ACTIVE,
        grants=[encode_grant(grant, compute_receipt(study, grant)) for grant in offers],
        rerun_count=study.rerun_count,
    )


def encode_step_fields(fields: Fields, privacy: PrivacySpec) -> fields_pb2.StepFields:
    """Encode the declaration of a reply. This may run the privacy accountant, and so block."""
    mu = compute_mu(privacy.epsilon, privacy.delta) if privacy.adds_noise else None
    message = fields_pb2.StepFields(mu=mu)
    for name, field in fields.items():
        mechanism = field.mechanism if privacy.adds_noise else None
        message.fields.add(
            name=name,
            dtype=field.dtype,
            shape=field.shape,
            description=field.description,
            support=field.support,
            mechanism=fields_pb2.ReplyField.Mechanism(**asdict(mechanism)) if mechanism else None,
        )
    return message
