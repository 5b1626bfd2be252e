"""The RSA keys of `jwt` secrets: the real one, and the dummy that jobs sign with."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from midwatch.model.errors import Invalid

_BITS = 2048


def load(pem: str, *, checked: bool = False) -> rsa.RSAPrivateKey:
    """`checked` skips the slow validation, for a key that passed it when it was stored."""
    try:
        key = serialization.load_pem_private_key(
            pem.encode(), None, unsafe_skip_rsa_key_validation=checked
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey) or key.key_size < _BITS:
        raise Invalid(
            f"The private key is not an RSA key of at least {_BITS} bits in PEM, or has a "
            "passphrase; give the key file as it was downloaded."
        )
    return key


def generate() -> str:
    unlocked = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = rsa.generate_private_key(65537, _BITS)
    return key.private_bytes(serialization.Encoding.PEM, *unlocked).decode()
