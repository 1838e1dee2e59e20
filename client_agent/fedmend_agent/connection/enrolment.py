"""Enrolment: the exchange of a one-time invitation for a registered credential."""

from fedmend.errors import ConflictError
from fedmend.v1.site_pb2 import EnrollRequest
from fedmend.wire.credentials import hash_secret
from fedmend.wire.invitation import Invitation
from fedmend_agent.connection.coordinator_client import (
    CONNECT_TIMEOUT_SECONDS,
    CoordinatorClient,
    connect_to_coordinator,
    translate_rpc_errors,
)
from fedmend_agent.connection.identity import SiteIdentity
from fedmend_agent.site_directory import SiteDirectory


async def enroll_site(
    site_directory: SiteDirectory, invitation: Invitation, *, replace: bool = False
) -> str:
    """Redeem `invitation`, write the identity file, and return the site's name.

    The call is idempotent, even after an interruption. Raises ConflictError if `site_directory`
    was enrolled with another invitation and `replace` is false.
    """
    new_identity = SiteIdentity.from_invitation(invitation)
    if site_directory.identity_file.exists():
        current_identity = SiteIdentity.load(site_directory.identity_file)
        if current_identity.invitation == new_identity.invitation:
            return current_identity.site
        if not replace:
            raise ConflictError(
                f"{site_directory.path} is already enrolled as {current_identity.site}; "
                "pass --home for another site, or --replace to give it this invitation's identity"
            )

    # Store the credential before redeeming the invitation, so that a retry sends the same one.
    pending_file = site_directory.path / f"enrolling-{new_identity.invitation[:16]}.json"
    if not pending_file.exists():
        new_identity.save(pending_file)
    identity = SiteIdentity.load(pending_file)
    request = EnrollRequest(
        token=invitation.token, credential_digest=hash_secret(identity.credentials[0])
    )

    async def redeem_invitation(client: CoordinatorClient) -> None:
        with translate_rpc_errors():
            membership = await client.stub.Enroll(request, timeout=CONNECT_TIMEOUT_SECONDS)
        identity.with_membership(membership).save(site_directory.identity_file)

    async with connect_to_coordinator(site_directory, identity, redeem_invitation):
        pending_file.unlink()
    return SiteIdentity.load(site_directory.identity_file).site
