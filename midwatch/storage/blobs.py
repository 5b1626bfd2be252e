"""Whole objects under a name of the caller's choice: log segments and skills."""

from midwatch.storage import layout
from midwatch.storage.bucket import Bucket
from midwatch.storage.compression import compress, decompress
from midwatch.storage.keyring import Keyring


class Blobs:
    def __init__(self, bucket: Bucket, keyring: Keyring, tenant_id: str) -> None:
        self._bucket = bucket
        self._key = keyring.of(tenant_id)
        self._tenant_id = tenant_id

    def put(self, name: str, data: bytes) -> int:
        """Returns the size of its object."""
        stored = self.stored_as(name)
        sealed = self._key.seal(stored, compress(data))
        self._bucket.put(stored, sealed)
        return len(sealed)

    def get(self, name: str) -> bytes:
        """Raises NotFound if there is none, and Damaged if it fails its check."""
        stored = self.stored_as(name)
        return decompress(self._key.open(stored, self._bucket.get(stored)))

    def delete(self, name: str) -> None:
        self._bucket.delete([self.stored_as(name)])

    def stored_as(self, name: str) -> str:
        """The name of its object in the bucket."""
        # A name may be a content digest, which would let the bucket's owner confirm a guess.
        return layout.blob(self._tenant_id, self._key.mac("blob", name.encode())[:20].hex())
