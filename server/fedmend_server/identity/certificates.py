"""The server's TLS certificate, which is renewed or reloaded while the coordinator runs."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from fedmend.errors import InvalidError
from fedmend.wire.invitation import split_address
from fedmend_server import clock
from fedmend_server.config import CoordinatorConfig
from fedmend_server.identity.authority import CertificateAuthority

AUTHORITY_FILE = "authority.key"
EXPIRY_WARNING_PERIOD = timedelta(days=30)
"""Operators are warned this long before a certificate or a site's credential expires."""
_RENEWAL_PERIOD = timedelta(days=45)
"""A certificate from the built-in CA is renewed this long before it expires."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsMaterial:
    """The server's private key, certificate chain and CA certificates, all as PEM."""

    key: bytes
    chain: bytes
    authorities: str
    """The CA certificates that clients are told to trust. Empty means the public CAs."""
    client_authorities: bytes | None
    """If set, every caller needs a client certificate issued by one of these CAs."""

    @cached_property
    def expires_at(self) -> datetime:
        """The earliest expiry in `chain`."""
        certificates = x509.load_pem_x509_certificates(self.chain)
        return min(certificate.not_valid_after_utc for certificate in certificates)

    @cached_property
    def hosts(self) -> list[str]:
        """The certificate's alternative names in lower case: hosts, wildcards and IP addresses."""
        for extension in x509.load_pem_x509_certificate(self.chain).extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                return [str(name.value).lower() for name in extension.value]
        return []

    def covers_host(self, host: str) -> bool:
        """Return whether the certificate is valid for `host`, by name or by wildcard."""
        host = host.lower()
        return host in self.hosts or f"*.{host.partition('.')[2]}" in self.hosts


class CertificateManager:
    """Keeps `current` up to date, from the configured files or else from the built-in CA."""

    def __init__(self, config: CoordinatorConfig) -> None:
        self._config = config
        self._authority = (
            None if config.tls_cert else CertificateAuthority(config.state_dir / AUTHORITY_FILE)
        )
        self._refresh_error = ""
        self.current = self._load_material(None)

    def refresh_material(self) -> None:
        """Renew the certificate or reread its files.

        If the files are invalid or only partly replaced, keep `current` and record a warning.
        """
        try:
            material = self._load_material(self.current)
        except (InvalidError, OSError) as error:
            self._refresh_error = f"the earlier certificate is still in use: {error}"
            return
        self._refresh_error = ""
        if material != self.current:
            self.current = material
            log.info("certificate.load", extra={"fields": {"expires": material.expires_at}})

    def list_warnings(self, addresses: Iterable[str]) -> list[str]:
        """Return warnings of a failed refresh, uncovered `addresses` and approaching expiry."""
        warnings = [self._refresh_error] if self._refresh_error else []
        warnings += [
            f"sites dial {address}, but the certificate is for "
            f"{', '.join(self.current.hosts) or 'no alternative name'}; see --address"
            for address in addresses
            if not self.current.covers_host(split_address(address)[0])
        ]
        if (expires_at := self.current.expires_at) < clock.now() + EXPIRY_WARNING_PERIOD:
            warnings.append(
                f"the certificate expires on {expires_at:%Y-%m-%d}; "
                f"replace {self._config.tls_cert} and its key, with no restart"
            )
        return warnings

    def _load_material(self, previous: TlsMaterial | None) -> TlsMaterial:
        config = self._config
        authorities = _read_certificates(config.tls_ca).decode() if config.tls_ca else ""
        client_authorities = _read_certificates(config.client_ca) if config.client_ca else None
        if self._authority is None:
            assert config.tls_cert
            assert config.tls_key
            key, chain = _read_key_and_chain(config.tls_key, config.tls_cert)
            return TlsMaterial(key, chain, authorities, client_authorities)
        if previous and previous.expires_at > clock.now() + _RENEWAL_PERIOD:
            key, chain = previous.key, previous.chain
        else:
            public_hosts = (split_address(address)[0] for address in config.addresses)
            hosts = sorted({config.local_host, "localhost", *public_hosts})
            key, chain = self._authority.issue_certificate(hosts)
        return TlsMaterial(key, chain, self._authority.pem + authorities, client_authorities)


def validate_tls_files(config: CoordinatorConfig) -> None:
    """Raise InvalidError if a TLS file in `config` is invalid.

    This lets a misconfigured standby fail at startup instead of at failover.
    """
    for path in filter(None, (config.tls_ca, config.client_ca)):
        _read_certificates(path)
    if config.tls_key and config.tls_cert:
        _read_key_and_chain(config.tls_key, config.tls_cert)


def _read_certificates(path: Path) -> bytes:
    """Return only the certificates in `path`, so that a key in the same file is never sent."""
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InvalidError(f"{path} holds no PEM certificate") from None
    encoding = serialization.Encoding.PEM
    return b"".join(certificate.public_bytes(encoding) for certificate in certificates)


def _read_key_and_chain(key_path: Path, chain_path: Path) -> tuple[bytes, bytes]:
    """Return both as PEM. Raises InvalidError unless they match and the certificate is valid."""
    key, chain = key_path.read_bytes(), _read_certificates(chain_path)
    try:
        public_key = serialization.load_pem_private_key(
            key, None, unsafe_skip_rsa_key_validation=True
        ).public_key()
    except ValueError, TypeError:
        raise InvalidError(f"{key_path} holds no PEM private key without a password") from None
    certificate = x509.load_pem_x509_certificate(chain)
    if certificate.public_key() != public_key:
        raise InvalidError(f"{key_path} is not the key of the first certificate in {chain_path}")
    if certificate.not_valid_after_utc < clock.now():
        raise InvalidError(f"{chain_path} expired on {certificate.not_valid_after_utc:%Y-%m-%d}")
    return key, chain
