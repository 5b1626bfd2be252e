"""The certificate authority that sandboxes trust, which lets the gateway terminate TLS."""

import os
import ssl
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from weakref import WeakKeyDictionary

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import normal_host

_PEM = serialization.Encoding.PEM
_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Midwatch gateway")])
_LEAF_NAME = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Midwatch sandbox")])
_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


class Authority:
    """The key is derived from the seed, so it needs no storage and survives a worker restart."""

    def __init__(self, seed: bytes) -> None:
        # 31 bytes are always less than the order of the curve.
        self._key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._server_names: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self._contexts = lru_cache(maxsize=512)(self._new_context)
        root = (
            self._builder(_NAME, self._key, days=3650)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage("key_cert_sign", "crl_sign"), critical=True)
        )
        self.pem = root.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()

    def context(self, host: str) -> ssl.SSLContext:
        """A server-side TLS context with a certificate for this host."""
        return self._contexts(host, datetime.now(UTC).date())

    def server_name(self, connection: object) -> str | None:
        """The SNI name that the client sent in its handshake."""
        return self._server_names.get(connection)

    def _new_context(self, host: str, _day: object) -> ssl.SSLContext:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        leaf = (
            self._builder(_LEAF_NAME, self._leaf_key, days=30)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        key = self._leaf_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.sni_callback = self._on_sni
        # A session ticket arrives after the handshake, and can stall a client that reads and
        # writes in separate threads, such as Python's websockets.sync.
        context.num_tickets = 0
        # OpenSSL reads a key only from a path. A memfd has a path but never touches the disk.
        with open(os.memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(key + leaf.public_bytes(_PEM))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _on_sni(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _context: object
    ) -> int | None:
        """Even a wrong name gets its certificate, so that the client can read why it is refused."""
        if name is not None:
            try:
                host = normal_host(name)
            except Invalid:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            self._server_names[connection] = host
            connection.context = self.context(host)
        return None

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=_NAME,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=days),
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _usage(*uses: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{use: use in uses for use in _USES})
