"""The envelope around everything that is stored: a format version, a key id and a ciphertext."""

import hmac

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from midwatch.model.errors import Damaged

FORMAT = 1
KEY_SIZE = 32
BUFFER_MARGIN = 16_400  # The cipher may need this much beyond its input: one of its own chunks.

_MAGIC = b"MW"
_ID_START = len(_MAGIC) + 1
_HEADER_SIZE = _ID_START + 8


class TenantKey:
    """Authenticated encryption ("sealing") that binds data to an owner and an object name."""

    def __init__(self, owner: str, secret: bytes) -> None:
        self._owner = owner
        self._secret = secret
        self._cipher_key = self.derive("seal")
        self.id = self.derive("id")[: _HEADER_SIZE - _ID_START]
        self._header = _MAGIC + bytes([FORMAT]) + self.id

    def seal(self, name: str, plain: bytes) -> bytes:
        cipher = Cobblestone256Encryptor(self._cipher_key, self._context(name))
        return b"".join((self._header, cipher.update(plain), cipher.finalize()))

    def open(self, name: str, sealed: bytes | memoryview) -> bytes:
        return bytes(
            self.open_into(memoryview(bytearray(len(sealed) + BUFFER_MARGIN)), name, sealed)
        )

    def open_into(self, buffer: memoryview, name: str, sealed: bytes | memoryview) -> memoryview:
        """Return the filled part of `buffer`, which must be BUFFER_MARGIN longer than `sealed`."""
        if key_id(name, sealed) != self.id:
            raise Damaged(
                f"The stored object {name} was sealed with another key, so it is damaged or "
                "another tenant's; restore it from a backup."
            )
        cipher = Cobblestone256Decryptor(self._cipher_key, self._context(name))
        try:
            filled = cipher.update_into(memoryview(sealed)[_HEADER_SIZE:], buffer)
            last = cipher.finalize()
        except InvalidTag:
            raise Damaged(
                f"The stored object {name} fails its integrity check, so it was altered, cut off "
                "or swapped with another; restore it from a backup."
            ) from None
        buffer[filled : filled + len(last)] = last
        return buffer[: filled + len(last)]

    def mac(self, purpose: str, data: bytes) -> bytes:
        return hmac.digest(self.derive(f"mac {purpose}"), data, "sha256")

    def derive(self, purpose: str) -> bytes:
        """A key for one purpose, which tells nothing of the others."""
        return HKDFExpand(SHA256(), KEY_SIZE, f"midwatch {purpose}".encode()).derive(self._secret)

    def _context(self, name: str) -> bytes:
        return self._header + f"{self._owner}\0{name}".encode()


def key_id(name: str, sealed: bytes | memoryview) -> bytes:
    """Validate the header, and return the id of the key that sealed this."""
    if len(sealed) < _HEADER_SIZE or sealed[: len(_MAGIC)] != _MAGIC:
        raise Damaged(
            f"The stored object {name} has no valid header, so it was altered or cut off; "
            "restore it from a backup."
        )
    if (version := sealed[len(_MAGIC)]) != FORMAT:
        raise Damaged(
            f"The stored object {name} has format {version}, and this release reads format "
            f"{FORMAT}; upgrade Midwatch, or restore the object from a backup if it is damaged."
        )
    return bytes(sealed[_ID_START:_HEADER_SIZE])
