"""The built-in operator account, available to anyone who can read the state directory."""

from contextlib import suppress

from fedmend.access import ACCESS_FILE, Access
from fedmend.errors import FedmendError
from fedmend.files import write_atomically
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain.accounts import Role
from fedmend_server.domain.events import COORDINATOR_ACTOR

ACCOUNT_NAME = "local"
AUTHORITIES_FILE = "ca.pem"


async def write_access_file(coordinator: Coordinator, port: int) -> None:
    """Write the local operator's access file and the CA file for a coordinator bound to `port`.

    The credential in an existing access file is reused if it is valid, and replaced otherwise.
    """
    config, accounts = coordinator.config, coordinator.accounts
    path = config.state_dir / ACCESS_FILE
    credential = None
    with suppress(FedmendError):
        stored_credential = Access.load(path).credential
        if accounts.authenticate(stored_credential).name == ACCOUNT_NAME:
            credential = stored_credential
    credential = credential or await accounts.add_user(
        COORDINATOR_ACTOR, ACCOUNT_NAME, Role.OPERATOR, replace_existing=True
    )
    # An institution's certificate does not cover the loopback address.
    local_addresses = () if config.tls_cert else (config.get_local_address(port),)
    addresses = tuple(dict.fromkeys((*local_addresses, *coordinator.addresses)))
    authorities = coordinator.certificates.current.authorities
    with write_atomically(config.state_dir / AUTHORITIES_FILE) as file:
        file.write(authorities.encode())
    Access(addresses, authorities, credential).save(path)
