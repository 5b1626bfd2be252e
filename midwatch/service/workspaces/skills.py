"""Skills in storage: one sealed archive each."""

import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime

from midwatch.model import skill
from midwatch.model.errors import NotFound, OverLimit, Unavailable
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.skill import SkillFile
from midwatch.records import skills, tenants, unused_blobs
from midwatch.records.database import Transaction
from midwatch.records.skills import Skill
from midwatch.service import disk
from midwatch.service.background import isolated
from midwatch.service.batches import BATCH, paced_write
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.workspaces.store import StorageQuota
from midwatch.storage.blobs import Blobs

_MTIME_NS = 946_684_800 * 10**9  # Fixed, as the digest does not cover it; zip needs 1980 or later.


def store(ctx: Context, tenant_id: str, files: Sequence[SkillFile]) -> str:
    """Store the skill, and return its digest. Call `require` when a revision takes it."""
    digest, blobs = skill.skill_digest(files), _blobs(ctx, tenant_id)
    with ctx.db.read() as tx:
        known, tier = skills.find(tx, tenant_id, digest), tenants.get(tx, tenant_id).tier
    if known:  # This repairs a lost object.
        blobs.put(_name(ctx, known), skill.pack(files))
        return digest
    # A new name, because an earlier copy of this skill may be about to be deleted.
    name = f"skills/{secrets.token_hex(16)}"
    quota = StorageQuota(ctx, tenant_id, tiers.tier_named(ctx, tier).storage)
    packed = skill.pack(files)
    if not disk.fits(ctx.settings, len(packed)):
        raise disk.DiskFull
    size = blobs.put(name, packed)
    try:
        with ctx.db.write(tenant_id) as tx:
            if skills.find(tx, tenant_id, digest):  # Another request has stored it meanwhile.
                unused_blobs.add(tx, tenant_id, [name])
            else:
                quota.check(tx, size)
                skills.add(tx, Skill(tenant_id, digest, name, size, ctx.now()))
    except OverLimit:
        blobs.delete(name)
        raise
    return digest


def require(tx: Transaction, tenant_id: str, digest: str | None) -> None:
    if digest and not skills.find(tx, tenant_id, digest):
        raise Unavailable("A prune removed this skill while it was being applied; try again.")


def load(ctx: Context, tenant_id: str, digest: str | None) -> list[SkillFile]:
    if digest is None:
        return []
    with ctx.db.read() as tx:
        found = skills.find(tx, tenant_id, digest)
    if found is None:
        raise NotFound("That revision's skill was pruned; apply the task again.")
    return skill.unpack(_blobs(ctx, tenant_id).get(_name(ctx, found)))


def entries(files: Sequence[SkillFile]) -> Iterator[tuple[Entry, list[bytes]]]:
    """The skill's folders and files, in the form that is sent to a sandbox."""
    for folder in skill.folders_of(files):
        yield Entry(folder.encode(), Kind.FOLDER, 0o755, _MTIME_NS), []
    for file in files:
        mode = 0o755 if file.executable else 0o644
        yield Entry(file.path.encode(), Kind.FILE, mode, _MTIME_NS, len(file.data)), [file.data]


def objects(ctx: Context, tx: Transaction, tenant_id: str) -> set[str]:
    """Where in the bucket the tenant's skills are."""
    blobs = _blobs(ctx, tenant_id)
    return {blobs.stored_as(_name(ctx, each)) for each in skills.matching(tx, tenant_id=tenant_id)}


def remove_unused(ctx: Context, tenant_id: str, cutoff: datetime) -> int:
    """Remove the skills from before the cutoff that no task or open run has, and count them."""
    with ctx.db.read() as tx:
        more = bool(skills.unused(tx, tenant_id, cutoff, limit=1))
    removed = 0
    while more:
        with paced_write(ctx, tenant_id) as tx:
            unused = skills.unused(tx, tenant_id, cutoff, BATCH)
            for each in unused:
                skills.remove(tx, each)
            unused_blobs.add(tx, tenant_id, [_name(ctx, each) for each in unused])
        removed, more = removed + len(unused), len(unused) == BATCH
    return removed


def measure(ctx: Context) -> None:
    """Periodic: record the sizes of the skills that an earlier release stored."""
    with ctx.db.read() as tx:
        unmeasured = skills.matching(tx, size=None)
    for each in unmeasured:
        with isolated(tenant_id=each.tenant_id):
            stored_as = _blobs(ctx, each.tenant_id).stored_as(_name(ctx, each))
            size = sum(found.size for found in ctx.bucket.list(stored_as))
            with ctx.db.write(each.tenant_id) as tx:
                skills.set_size(tx, each, size)


def _blobs(ctx: Context, tenant_id: str) -> Blobs:
    return Blobs(ctx.bucket, ctx.keyring, tenant_id)


def _name(ctx: Context, stored: Skill) -> str:
    """An earlier release named a skill by an HMAC of its digest."""
    mac = ctx.keyring.of(stored.tenant_id).mac
    return stored.blob or "skills/" + mac("skill", stored.digest.encode()).hex()
