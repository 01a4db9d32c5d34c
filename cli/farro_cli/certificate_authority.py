"""A private certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CA_VALIDITY_DAYS = 3650
_HOST_VALIDITY_DAYS = 825
_CA_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Farro cluster CA")])
# With no common name, a certificate also works with an etcd that uses password authentication.
_HOST_NAME = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Farro")])


class CertificateAuthority:
    """A CA's certificate and private key, which sign the certificates of a cluster's hosts."""

    def __init__(self, certificate_pem: bytes, key_pem: bytes) -> None:
        key = serialization.load_pem_private_key(key_pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError(f"key_pem must hold an elliptic-curve key, not {type(key).__name__}")
        if x509.load_pem_x509_certificate(certificate_pem).public_key() != key.public_key():
            raise ValueError("key_pem doesn't match the public key of certificate_pem")
        self.certificate_pem, self.key_pem, self._key = certificate_pem, key_pem, key

    @classmethod
    def create(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        key_usage = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _create_certificate_builder(_CA_NAME, key, _CA_VALIDITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(key_usage, critical=True)
        )
        return cls(_sign_certificate(builder, key), _encode_key_pem(key))

    def issue_certificate(self, host: str) -> tuple[bytes, bytes]:
        """Returns a new certificate for `host` and its private key, both in PEM format."""
        try:
            name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        key = ec.generate_private_key(ec.SECP256R1())
        key_usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            _create_certificate_builder(_HOST_NAME, key, _HOST_VALIDITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(key_usages), critical=False)
            .add_extension(issuer, critical=False)
        )
        return _sign_certificate(builder, self._key), _encode_key_pem(key)


def _create_certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, validity_days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=_CA_NAME,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=validity_days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _sign_certificate(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> bytes:
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _encode_key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
