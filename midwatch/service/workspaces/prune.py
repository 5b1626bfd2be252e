"""Removes old versions, runs' files, unused skills and logs, and frees their space."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from midwatch.model.access import Caller, Right
from midwatch.model.files.types import Pruned
from midwatch.model.names import check_name
from midwatch.model.units import MiB, format_duration
from midwatch.records import logs as log_records
from midwatch.records import runs, snapshots, triggers, versions
from midwatch.records.storage_use import stored_bytes
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.batches import BATCH, batches, paced_write
from midwatch.service.context import Context
from midwatch.service.workspaces import ballast, skills, unused_environments
from midwatch.service.workspaces.deletion import delete_unused
from midwatch.service.workspaces.sweep import RepackFailed, sweep

SEGMENTS_PER_TRANSACTION = 1000
EVENT_BYTES_PER_TRANSACTION = 16 * MiB


def prune(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str | None,
    keep: timedelta,
    *,
    logs: bool = False,
) -> Pruned:
    """Remove the versions that were replaced, and the files of runs that ended, `keep` ago.

    With `logs`, those runs' logs and events are removed too. Skills belong to no workspace, so the
    unused ones are always removed.
    """
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    workspace = None if workspace is None else check_name("workspace", workspace)
    cutoff = ctx.now() - keep
    old = OldFiles.find(ctx, tenant.id, workspace, cutoff)
    with ctx.db.read() as tx:
        before = stored_bytes(tx, tenant.id)
        logged = log_records.of_runs_ended_before(tx, tenant.id, workspace, cutoff) if logs else []
        with_event = triggers.of_runs_ended_before(tx, tenant.id, workspace, cutoff) if logs else []
    ballast.release_if_full(ctx.settings)
    old.audit(ctx, caller.actor, keep, len(logged))
    removed = old.remove(ctx)
    _remove_logs(ctx, tenant.id, logged)
    _remove_events(ctx, tenant.id, with_event)
    removed_skills = skills.remove_unused(ctx, tenant.id, cutoff)
    unused_environments.remove(ctx, tenant.id)
    warnings = _free_space(ctx, tenant.id)
    with ctx.db.read() as tx:
        after, log_bytes = stored_bytes(tx, tenant.id), log_records.stored_bytes(tx, tenant.id)
    return {
        "versions": removed,
        "logs": len(logged),
        "skills": removed_skills,
        "freed_bytes": max(0, before - after),
        "stored_bytes": after,
        "log_bytes": log_bytes,
        "warnings": warnings,
    }


@dataclass(frozen=True)
class OldFiles:
    """The versions that were replaced before a cutoff, and the runs that left files before it."""

    tenant_id: str
    workspace: str | None
    numbers: dict[str, list[int]]  # By workspace, oldest first.
    run_ids: list[str]

    @classmethod
    def find(
        cls, ctx: Context, tenant_id: str, workspace: str | None, cutoff: datetime
    ) -> "OldFiles":
        with ctx.db.read() as tx:
            names = [workspace] if workspace else versions.workspaces(tx, tenant_id)
            numbers = {name: versions.replaced(tx, tenant_id, name, cutoff) for name in names}
            run_ids = snapshots.of_runs_ended_before(tx, tenant_id, workspace, cutoff)
        return cls(tenant_id, workspace, numbers, run_ids)

    @property
    def version_count(self) -> int:
        return sum(map(len, self.numbers.values()))

    def audit(self, ctx: Context, actor: str, keep: timedelta, logs: int = 0) -> None:
        """Call this before `remove`, so that an interrupted removal is in the audit log too."""
        detail = {
            "workspace": self.workspace,
            "keep": format_duration(keep),
            "versions": self.version_count,
            **({"logs": logs} if logs else {}),
        }
        with ctx.db.write(self.tenant_id) as tx:
            audit_log.record(ctx, tx, self.tenant_id, actor, "files.pruned", detail)

    def remove(self, ctx: Context) -> int:
        """Remove their rows, and return the number of versions. A sweep then frees the space."""
        for run_ids in batches(self.run_ids):
            with paced_write(ctx, self.tenant_id) as tx:
                snapshots.remove(tx, run_ids)
        removed = 0
        for name, numbers in self.numbers.items():
            for some in batches(numbers, 5 * BATCH):
                with paced_write(ctx, self.tenant_id) as tx:
                    removed += versions.remove_up_to(tx, self.tenant_id, name, some[-1])
        return removed


def _remove_logs(ctx: Context, tenant_id: str, run_ids: list[str]) -> None:
    for some in batches(run_ids, BATCH // 4):
        done = False
        while not done:
            with paced_write(ctx, tenant_id) as tx:
                if done := log_records.remove_some(tx, tenant_id, some, SEGMENTS_PER_TRANSACTION):
                    for run in runs.with_ids(tx, some):
                        runs.add_warnings(tx, run, ["Its log was pruned."])
        delete_unused(ctx, tenant_id)


def _remove_events(ctx: Context, tenant_id: str, run_ids: list[str]) -> None:
    for some in batches(run_ids):
        done = False
        while not done:
            with paced_write(ctx, tenant_id) as tx:
                done = triggers.remove_some_events(tx, some, EVENT_BYTES_PER_TRANSACTION)


def _free_space(ctx: Context, tenant_id: str) -> list[str]:
    """Returns the warnings."""
    warnings = []
    delete_unused(ctx, tenant_id)
    try:
        sweep(ctx, tenant_id)
    except RepackFailed as error:
        warnings.append(f"Partly used packs are not compacted yet, so prune again later. {error}")
    if not delete_unused(ctx, tenant_id):
        warnings.append("A backup is in progress; the disk gets the space back when it has ended.")
    return warnings
