"""A certificate authority for the servers that tests start."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_NAME = x509.Name.from_rfc4514_string("CN=Test upstreams")


class Authority:
    def __init__(self, folder):
        self.file = folder / "ca.pem"
        self._key = ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
        extensions = {x509.BasicConstraints(True, 0): True, signs_certificates: True}
        self.file.write_bytes(self._sign(_NAME, self._key, extensions))

    def issue(self, host):
        """A file with a certificate for this name, and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(host)])
        certificate = self._sign(x509.Name.from_rfc4514_string(f"CN={host}"), key, {names: False})
        unlocked = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        path = self.file.with_name(f"{host}.pem")
        path.write_bytes(certificate + key.private_bytes(_PEM, *unlocked))
        return path

    def server_context(self, host):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(host))
        return context

    def _sign(self, subject, key, extensions):
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            _NAME, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        identifiers = {
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()): False,
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()): False,
        }
        for extension, critical in (extensions | identifiers).items():
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)
