"""The coordinator's built-in certificate authority (CA)."""

import ipaddress
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmend.errors import InvalidError
from fedmend.files import write_atomically
from fedmend_server import clock

_AUTHORITY_LIFETIME = timedelta(days=20 * 365)
_SERVER_CERTIFICATE_LIFETIME = timedelta(days=90)
_CLOCK_SKEW_ALLOWANCE = timedelta(days=2)
"""Certificates are backdated by this much, so that a site with a slow clock accepts them."""
_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """A self-signed CA that issues the server certificate. `pem` is its own certificate."""

    def __init__(self, path: Path) -> None:
        """Load the CA's key and certificate from `path`, generating the file if it is missing."""
        if not path.exists():
            with write_atomically(path) as file:
                file.write(_generate_authority_pem())
        pem = path.read_bytes()
        try:
            key = serialization.load_pem_private_key(pem, None)
            self._certificate = x509.load_pem_x509_certificate(pem)
        except ValueError:
            raise InvalidError(f"{path} is damaged; restore it from a backup") from None
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key
        self.pem = self._certificate.public_bytes(_PEM).decode()

    def issue_certificate(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """Return a new private key and its server certificate for `hosts`, both as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        # Hosts are listed only as alternative names: a common name is limited to 64 characters.
        alternative_names = x509.SubjectAlternativeName(map(_build_general_name, hosts))
        certificate = (
            _create_certificate_builder("fedmend coordinator", key, _SERVER_CERTIFICATE_LIFETIME)
            .issuer_name(self._certificate.subject)
            .add_extension(alternative_names, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer_key_id, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _serialize_key(key), certificate.public_bytes(_PEM)


def _generate_authority_pem() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    common_name = f"fedmend authority {key_id.digest.hex()[:8]}"
    key_usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _create_certificate_builder(common_name, key, _AUTHORITY_LIFETIME)
        .issuer_name(_build_subject(common_name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(key_id, critical=False)
        .sign(key, hashes.SHA256())
    )
    return _serialize_key(key) + certificate.public_bytes(_PEM)


def _create_certificate_builder(
    common_name: str, key: ec.EllipticCurvePrivateKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        subject_name=_build_subject(common_name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=clock.now() - _CLOCK_SKEW_ALLOWANCE,
        not_valid_after=clock.now() + lifetime,
    )


def _build_subject(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _serialize_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
