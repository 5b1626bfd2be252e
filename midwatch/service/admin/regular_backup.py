"""Makes one of the regular backups, records how it went, and reports on that."""

import re
from pathlib import Path

import structlog

from midwatch.model.errors import Invalid, MidwatchError, Unavailable
from midwatch.model.files.types import BackedUp
from midwatch.model.health import Finding
from midwatch.records import backups
from midwatch.service.admin import backup, backup_schedule
from midwatch.service.context import Context

_log = structlog.get_logger()

_FSTAB, _MOUNTS = Path("/etc/fstab"), Path("/proc/self/mounts")
_SAME_DISK = "The backups are on the same disk as the home, and would be lost with it."


def take(ctx: Context, host_id: str, *, last_try: bool) -> BackedUp:
    """Raises `Unavailable` if another try may help. Only a final failure is recorded."""
    with ctx.db.read() as tx:
        plan = backups.plan(tx)
    if plan is None or plan.host_id != host_id:
        raise Invalid("This host does not make the regular backups; see MIDWATCH_BACKUP_TO.")
    folder = Path(plan.folder)
    try:
        _check_mounted(folder, had_backup=plan.taken_at is not None)
        copied = backup.back_up(ctx, folder)
    except Exception as error:
        if last_try or isinstance(error, Invalid):
            backup_schedule.record(ctx, folder, error=_explain(error))
            raise
        if isinstance(error, MidwatchError):  # Such as a prune that ran meanwhile.
            raise Unavailable(str(error)) from None
        raise
    if backup.shares_disk_with_home(ctx, folder):
        copied["warnings"].append(_SAME_DISK)
    for warning in copied["warnings"]:
        _log.warning("the backup has a warning", warning=warning)
    return copied


def probe(ctx: Context) -> Finding | None:
    with ctx.db.read() as tx:
        plan = backups.plan(tx)
    return Finding(problem) if plan and (problem := plan.problem(ctx.now())) else None


def describe(ctx: Context) -> str:
    """For `doctor`, when the probe finds nothing."""
    with ctx.db.read() as tx:
        plan = backups.plan(tx)
    if plan is None:
        return "no regular backups; MIDWATCH_BACKUP_TO turns them on"
    if plan.taken_at is None:
        return f"the first one, to {plan.folder}, is not finished yet"
    last, folder = f"the last one is of {plan.schedule.local(plan.taken_at)}", Path(plan.folder)
    at_risk = folder.exists() and backup.shares_disk_with_home(ctx, folder)
    return f"{last}, in {folder}" + (f". {_SAME_DISK}" if at_risk else "")


def _explain(error: Exception) -> str:
    if isinstance(error, MidwatchError):
        return str(error)
    return f"{type(error).__name__}; the worker's log has the details."


def _check_mounted(folder: Path, *, had_backup: bool) -> None:
    """Below an unmounted mount point, a backup would fill the disk that it is meant to outlive."""
    for point in _mount_points(_FSTAB) - _mount_points(_MOUNTS):
        if folder.resolve().is_relative_to(point):
            raise Invalid(f"{point} is in {_FSTAB}, but is not mounted; mount it.")
    if had_backup and not backup.is_backup(folder):
        raise Invalid(
            f"The last backup is no longer in {folder}; mount its disk, or start anew with "
            f"`midwatch backup {folder}`."
        )


def _mount_points(table: Path) -> set[Path]:
    """From a file in the format of fstab(5), which writes a space as \\040."""
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    found = (re.match(r"\s*[^#\s]\S*\s+(/\S+)", line) for line in lines)
    return {Path(entry[1].replace(r"\040", " ")) for entry in found if entry}
