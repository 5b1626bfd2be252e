"""The overnight report: what ran, failed, changed or was blocked in a period, and its cost."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from midwatch.model.access import Caller, Right
from midwatch.model.incidents import WORK, IncidentInfo
from midwatch.model.reports.overnight import Overnight, Tally, TaskNight, yesterday_evening
from midwatch.model.runs.run import Reason, Status, no_files
from midwatch.model.units import format_money, format_seconds, format_time
from midwatch.records import incidents, notifications, run_stats, schedules, tasks
from midwatch.records.incidents import Incident
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.admin import health
from midwatch.service.context import Context
from midwatch.service.notifications import channels
from midwatch.service.runs import requests

MAX_LISTED = 50


@dataclass
class _Sums:
    statuses: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    cost: Decimal = Decimal(0)

    def add(self, run: Run) -> None:
        files = run.files or no_files()
        self.statuses[run.status.value] += 1
        self.cost += run.model_cost
        self.counts.update(
            rejected=len(files["rejected"]),
            conflicts=len(files["conflicts"]),
            denied=run.egress_denied,
            milliseconds=run.sandbox_ms,
        )
        if run.version is not None:  # What a failed run left did not change the workspace.
            self.counts.update(
                added=files["added"], changed=files["changed"], deleted=files["deleted"]
            )

    def tally(self) -> Tally:
        return {
            "runs": self.statuses.total(),
            "statuses": dict(self.statuses),
            "files_added": self.counts["added"],
            "files_changed": self.counts["changed"],
            "files_deleted": self.counts["deleted"],
            "files_rejected": self.counts["rejected"],
            "conflicts": self.counts["conflicts"],
            "requests_denied": self.counts["denied"],
            "sandbox_seconds": format_seconds(self.counts["milliseconds"]),
            "model_cost_usd": format_money(self.cost),
        }


def overnight(
    ctx: Context, caller: Caller, tenant_name: str, since: datetime | None = None
) -> Overnight:
    """The runs that ended since then or are still open. The default is yesterday evening in UTC."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    now, faults = ctx.now(), health.describe(ctx, caller)
    since = since or yesterday_evening(now)
    total, by_task, latest = _Sums(), defaultdict[str, _Sums](_Sums), dict[str, Run]()
    problems, held, problem_count = deque[Run](maxlen=MAX_LISTED), deque[Run](maxlen=MAX_LISTED), 0
    missed: dict[
        str, Run
    ] = {}  # The latest of each task, so that an outage does not hide failures.
    with ctx.db.read() as tx:
        for run in run_stats.of_period(tx, tenant.id, since, now):
            total.add(run)
            by_task[run.task].add(run)
            latest[run.task] = run
            if run.reason is Reason.MISSED:
                missed[run.task] = run
                problem_count += 1
            elif _has_problem(run):
                problems.appendleft(run)
                problem_count += 1
            if run.status in (Status.WAITING, Status.PAUSED):
                held.appendleft(run)
        listed = sorted([*problems, *missed.values()], key=lambda run: run.queued_at, reverse=True)
        return {
            "tenant": tenant.name,
            "since": format_time(since),
            "until": format_time(now),
            "total": total.tally(),
            "tasks": [_task_summary(by_task[name], latest[name]) for name in sorted(by_task)],
            "trouble": [requests.record(tx, run) for run in listed[:MAX_LISTED]],
            "trouble_count": problem_count,
            "held": [requests.record(tx, run) for run in held],
            "unapproved": [t.name for t in tasks.of_tenant(tx, tenant.id) if t.pending_digest],
            "paused_schedules": sorted(schedules.paused_tasks(tx, tenant.id)),
            "failing_channels": [
                channels.info(tx, each)
                for each in notifications.channels_of(tx, tenant.id)
                if each.error
            ],
            "faults": faults,
            "incidents": [
                _incident(each)
                for each in incidents.of_period(tx, tenant.id, WORK, since)[-MAX_LISTED:]
            ],
        }


def _incident(incident: Incident) -> IncidentInfo:
    return {
        "began_at": format_time(incident.began_at),
        "ended_at": format_time(incident.ended_at) if incident.ended_at else None,
        "cause": incident.cause,
    }


def _task_summary(sums: _Sums, last: Run) -> TaskNight:
    return {"task": last.task, "last_run": last.id, "last_status": last.status, **sums.tally()}


def _has_problem(run: Run) -> bool:
    files = run.files or no_files()
    return bool(
        run.status in (Status.FAILED, Status.REFUSED)
        or run.reason is Reason.TERMINATED
        or run.egress_denied
        or files["rejected"]
        or files["conflicts"]
    )
