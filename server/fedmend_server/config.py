"""The coordinator's configuration."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedmend.access import DEFAULT_LISTEN
from fedmend.errors import InvalidError
from fedmend.user_code import ModelSource
from fedmend.wire.invitation import split_address


def split_listen_address(address: str) -> tuple[str, int]:
    """Split `address` into host and port like `split_address`, but allow port 0."""
    if address.endswith(":0"):
        return split_address(f"{address[:-1]}1")[0], 0
    return split_address(address)


@dataclass(frozen=True)
class CoordinatorConfig:
    """The options of `fedmend serve`. Raises InvalidError if they are malformed or inconsistent."""

    state_dir: Path
    database: str | None = None
    """A SQLAlchemy URL. Defaults to a SQLite file in `state_dir`."""
    listen: str = DEFAULT_LISTEN
    """HOST:PORT to bind. Port 0 selects any free port."""
    addresses: tuple[str, ...] = ()
    """The addresses that sites connect to, including standbys. Defaults to the bound address."""
    dashboard: str | None = None
    """HOST:PORT of the dashboard and the metrics, or None to disable them."""
    standby: bool = False
    """Whether to wait, instead of failing, while another coordinator is the leader."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    """CA certificates for sites to trust, in addition to the built-in CA if that is in use."""
    client_ca: Path | None = None
    """If set, every caller needs a client certificate issued by a CA in this file."""
    models: Mapping[str, ModelSource] = field(default_factory=dict)
    """The custom models' factories and the files of weights that study files may use, by name."""

    def __post_init__(self) -> None:
        for address in self.addresses:
            split_address(address)
        if self.dashboard:
            split_listen_address(self.dashboard)
        if self.listens_on_all_interfaces and not self.addresses:
            raise InvalidError(f"with --listen {self.listen}, give the --address that sites dial")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidError("--tls-cert and --tls-key must be given together")

    @property
    def listen_host(self) -> str:
        return split_listen_address(self.listen)[0]

    @property
    def listens_on_all_interfaces(self) -> bool:
        host = self.listen_host
        try:
            return ipaddress.ip_address(host).is_unspecified
        except ValueError:
            return False

    @property
    def local_host(self) -> str:
        """The host that clients on the coordinator's machine connect to."""
        return "127.0.0.1" if self.listens_on_all_interfaces else self.listen_host

    def get_local_address(self, port: int) -> str:
        """Return HOST:PORT for `local_host` and `port`, with an IPv6 host in brackets."""
        host = self.local_host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
