"""One small object per version, so that workspaces can be recovered from the bucket alone."""

from collections.abc import Iterator

import msgspec

from midwatch.model.files.version import Version
from midwatch.storage import layout
from midwatch.storage.bucket import Bucket
from midwatch.storage.sealing import TenantKey


def workspace_id(key: TenantKey, workspace: str) -> str:
    """Identifies a workspace in the bucket and in a local folder. Unique across tenants."""
    return key.mac("workspace", workspace.encode())[:12].hex()


class Markers:
    def __init__(self, bucket: Bucket, key: TenantKey, tenant_id: str) -> None:
        self._bucket = bucket
        self._key = key
        self._tenant_id = tenant_id

    def put(self, version: Version) -> None:
        name = self.name(version.workspace, version.number)
        self._bucket.put(name, self._key.seal(name, msgspec.msgpack.encode(version)))

    def get(self, name: str) -> Version:
        return msgspec.msgpack.decode(self._key.open(name, self._bucket.get(name)), type=Version)

    def names(self) -> Iterator[str]:
        return (found.name for found in self._bucket.list(layout.markers(self._tenant_id)))

    def delete_before(self, workspace: str, number: int) -> None:
        kept = self.name(workspace, number)
        found = self._bucket.list(kept.rpartition("/")[0] + "/")
        self._bucket.delete([marker.name for marker in found if marker.name < kept])

    def name(self, workspace: str, number: int) -> str:
        return layout.marker(self._tenant_id, workspace_id(self._key, workspace), number)
