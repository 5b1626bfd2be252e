"""The master key, in a file, and the data keys that it wraps, in the bucket.

The file holds one key per line. The first wraps data keys. Any others are left from an interrupted
rotation, and are used only to unwrap.
"""

import fcntl
import re
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

from midwatch.home import write_private
from midwatch.model.errors import Damaged, NotFound, Unavailable
from midwatch.model.text.escape import decode_file
from midwatch.storage import layout
from midwatch.storage.bucket import Bucket
from midwatch.storage.sealing import KEY_SIZE, TenantKey, key_id

INSTALLATION = "installation"
_TENANT_ID = re.compile(r"[0-9a-f]{16}")


class _DataKey(msgspec.Struct):
    secret: bytes
    name: str  # The tenant's, so that the bucket and the master key are enough to recover it.


def new_master_key(path: Path) -> None:
    """Make the master key file, unless there is one."""
    if not path.exists():
        _write_masters(path, [secrets.token_bytes(KEY_SIZE)])


class Keyring:
    def __init__(self, bucket: Bucket, master_key_path: Path) -> None:
        self._bucket = bucket
        self._path = master_key_path
        self._rotation_lock = master_key_path.with_name(f"{master_key_path.name}.lock")
        self._keys: dict[str, TenantKey] = {}

    def create(self, tenant_id: str, name: str) -> None:
        """Give a tenant its key. One that exists is never replaced."""
        master = self._masters()[0]
        with suppress(NotFound):  # Fail if this host's master key was rotated out.
            self._unwrap(INSTALLATION, self._masters())
        fresh = _DataKey(secrets.token_bytes(KEY_SIZE), name)
        self._bucket.put_new(layout.key(tenant_id), _wrap(master, tenant_id, fresh))
        # A rotation that began meanwhile may have listed the keys before this one was there.
        if (current := self._masters()[0]) != master:
            self._rewrap(tenant_id, [current, master])

    def destroy(self, tenant_id: str) -> None:
        self._bucket.delete([layout.key(tenant_id)])
        # A running rotation may write the key back, so wait for it and delete the key again.
        with suppress(FileNotFoundError), open(self._rotation_lock) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            self._bucket.delete([layout.key(tenant_id)])
        self._keys.pop(tenant_id, None)

    def of(self, tenant_id: str) -> TenantKey:
        if (key := self._keys.get(tenant_id)) is None:
            secret = self._unwrap(tenant_id, self._masters()).secret
            key = self._keys[tenant_id] = TenantKey(tenant_id, secret)
        return key

    def has(self, tenant_id: str) -> bool:
        """Whether the key is cached."""
        return tenant_id in self._keys

    def preload(self, scope: str) -> None:
        """Cache the key if `scope` is a tenant's id, so that using it later needs no request."""
        if _TENANT_ID.fullmatch(scope):
            with suppress(NotFound):  # The tenant is being removed.
                self.of(scope)

    def installation(self) -> TenantKey:
        """The key for what belongs to no tenant, made on first use."""
        with suppress(NotFound):
            return self.of(INSTALLATION)
        self.create(INSTALLATION, INSTALLATION)
        return self.of(INSTALLATION)

    def tenants(self) -> dict[str, str]:
        """The name of each tenant that has a key, by id."""
        masters = self._masters()
        return {o: self._unwrap(o, masters).name for o in self._owners() if o != INSTALLATION}

    def check(self, wrapped: bytes) -> None:
        """Raise unless the master key opens this copy of the installation's key."""
        self._open(INSTALLATION, wrapped, self._masters())

    def rotate(self) -> int:
        """Wrap every data key under a new master key, and count them. Safe to interrupt."""
        self.tenants()  # Under the wrong master key, stop before anything changes.
        with open(self._rotation_lock, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two at once would each drop the other's key.
            masters = [secrets.token_bytes(KEY_SIZE), *self._masters()]
            _write_masters(self._path, masters)
            owners = self._owners()
            for owner in owners:
                with suppress(NotFound):  # Its tenant was removed just now.
                    self._rewrap(owner, masters)
            _write_masters(self._path, masters[:1])
        return len(owners)

    def _owners(self) -> list[str]:
        return [found.name.removeprefix(layout.KEYS) for found in self._bucket.list(layout.KEYS)]

    def _rewrap(self, owner: str, masters: list[bytes]) -> None:
        self._bucket.put(layout.key(owner), _wrap(masters[0], owner, self._unwrap(owner, masters)))

    def _unwrap(self, owner: str, masters: list[bytes]) -> _DataKey:
        return self._open(owner, self._bucket.get(layout.key(owner)), masters)

    def _open(self, owner: str, wrapped: bytes, masters: list[bytes]) -> _DataKey:
        name = layout.key(owner)
        for master in masters:
            key = TenantKey(owner, master)
            if key.id == key_id(name, wrapped):
                return msgspec.msgpack.decode(key.open(name, wrapped), type=_DataKey)
        raise Damaged(
            f"The master key in {self._path} is not the one that sealed this data; put the "
            "right one there, or name it with MIDWATCH_MASTER_KEY_FILE."
        )

    def _masters(self) -> list[bytes]:
        """Read the file on every call, so that a running process sees a rotation."""
        try:
            text = decode_file(self._path.read_bytes(), str(self._path))
        except OSError as error:
            raise Unavailable(
                f"The master key {self._path} cannot be read ({error.strerror}); put it there, "
                "or name it with MIDWATCH_MASTER_KEY_FILE."
            ) from None
        with suppress(ValueError):
            masters = [bytes.fromhex(line) for line in text.split()]
            if {len(master) for master in masters} == {KEY_SIZE}:
                return masters
        raise Damaged(
            f"{self._path} is not a master key, which is {KEY_SIZE * 2} hexadecimal digits; "
            "put your copy of the key there."
        )


def _wrap(master: bytes, owner: str, key: _DataKey) -> bytes:
    return TenantKey(owner, master).seal(layout.key(owner), msgspec.msgpack.encode(key))


def _write_masters(path: Path, masters: list[bytes]) -> None:
    write_private(path, "".join(f"{master.hex()}\n" for master in masters).encode())
