"""Certificates for TLS: the head's own authority, those that it issues, and a check of those that an admin
brings. Only a cluster with TLS loads this module.
"""

import datetime
import ipaddress
import secrets
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trialyard.model.errors import InvalidRequestError
from trialyard.private_files import write_private

HEAD_NAME = "trialyard-head"
"""Only the head's certificate is for this name. Clients ask for it whichever address they dial, so they also
recognise the head through a tunnel, or after its address has changed."""
_LIFETIME = datetime.timedelta(days=20 * 365)
"""Ray reads a certificate only as it starts, so one that ran out would stop a running cluster."""
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM


class NodeKey(NamedTuple):
    """Both in PEM."""

    private: bytes
    public: bytes


def new_node_key() -> NodeKey:
    key = ec.generate_private_key(ec.SECP256R1())
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return NodeKey(_private_pem(key), public)


class Authority:
    """The one in `folder`, which is made if there is none."""

    def __init__(self, folder: Path) -> None:
        key_file, self.file = folder / "ca.key", folder / "ca.crt"
        try:
            if not self.file.exists():
                _make_authority(key_file, self.file)
            key = serialization.load_pem_private_key(key_file.read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate(self.file.read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidRequestError(
                f"The cluster's authority in {folder} cannot be used: {error}. Restore it from a copy, or "
                "remove the folder. The head then makes a new one, and all nodes and users need new tokens."
            ) from None
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key

    def issue(self, public_key: bytes, node: str, hosts: Iterable[str]) -> bytes:
        """Ray's processes are servers and clients of each other, so it is good for both."""
        try:
            key = serialization.load_pem_public_key(public_key)
        except ValueError:
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidRequestError("A node's public key must be an elliptic curve key, in PEM.")
        names = map(_alternative_name, dict.fromkeys([*hosts, "127.0.0.1", "localhost"]))
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return (
            _unsigned(_name(node), self._certificate.subject, key)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )


def check_brought(certificate: str, key: str, authority: str, ip: str) -> None:
    """Has the certificate shake hands with itself, in memory, as two of Ray's processes would. With one that
    fails this, Ray hangs as it starts and does not say why.
    """
    contexts = [ssl.SSLContext(each) for each in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)]
    for context in contexts:
        context.verify_mode = ssl.CERT_REQUIRED
        with _refusing(f"--tls-ca {authority} must be a certificate in PEM"):
            context.load_verify_locations(authority)
        with _refusing(
            f"--tls-cert {certificate} and --tls-key {key} must be in PEM, the key not encrypted, and the "
            "key's own certificate the first in its file"
        ):
            # Without a password, OpenSSL would ask for that of an encrypted key on the terminal.
            context.load_cert_chain(certificate, key, password="")
    with _refusing(
        f"--tls-cert {certificate} must be valid now, be signed by {authority}, be good for servers and "
        f"clients, and have {ip} as a subject alternative name"
    ):
        out, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = contexts[0].wrap_bio(back, out, server_hostname=ip)
        server = contexts[1].wrap_bio(out, back, server_side=True)
        for end in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()


@contextmanager
def _refusing(rule: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error.strerror
        raise InvalidRequestError(f"{rule}. The cause given is: {str(cause).rstrip('.')}.") from None


def _make_authority(key_file: Path, file: Path) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"trialyard {secrets.token_hex(4)}")
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    certificate = (
        _unsigned(name, name, key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    write_private(key_file, _private_pem(key))
    write_private(file, certificate.public_bytes(_PEM))


def _unsigned(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - _CLOCK_SKEW, now + _LIFETIME
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
