"""Skills in storage: one sealed archive each."""

from collections.abc import Iterator, Sequence

from midwatch.model import skill
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.skill import SkillFile
from midwatch.records import tasks
from midwatch.records.database import Transaction
from midwatch.service.context import Context
from midwatch.storage.blobs import Blobs

_MTIME_NS = 946_684_800 * 10**9  # Fixed, as the digest does not cover it; zip needs 1980 or later.


def store(ctx: Context, tenant_id: str, files: Sequence[SkillFile]) -> str:
    digest = skill.skill_digest(files)
    _blobs(ctx, tenant_id).put(_name(ctx, tenant_id, digest), skill.pack(files))
    return digest


def load(ctx: Context, tenant_id: str, digest: str | None) -> list[SkillFile]:
    if digest is None:
        return []
    return skill.unpack(_blobs(ctx, tenant_id).get(_name(ctx, tenant_id, digest)))


def entries(files: Sequence[SkillFile]) -> Iterator[tuple[Entry, list[bytes]]]:
    """The skill's folders and files, in the form that is sent to a sandbox."""
    for folder in skill.folders_of(files):
        yield Entry(folder.encode(), Kind.FOLDER, 0o755, _MTIME_NS), []
    for file in files:
        mode = 0o755 if file.executable else 0o644
        yield Entry(file.path.encode(), Kind.FILE, mode, _MTIME_NS, len(file.data)), [file.data]


def objects(ctx: Context, tx: Transaction, tenant_id: str) -> set[str]:
    """Where in the bucket the skills of the tenant's revisions are."""
    blobs = _blobs(ctx, tenant_id)
    return {blobs.stored_as(_name(ctx, tenant_id, each)) for each in tasks.skills(tx, tenant_id)}


def _blobs(ctx: Context, tenant_id: str) -> Blobs:
    return Blobs(ctx.bucket, ctx.keyring, tenant_id)


def _name(ctx: Context, tenant_id: str, digest: str) -> str:
    # The name is an HMAC, so that the bucket's owner cannot recognize a published skill.
    return "skills/" + ctx.keyring.of(tenant_id).mac("skill", digest.encode()).hex()
