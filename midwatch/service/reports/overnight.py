"""The overnight report: what ran, failed, changed or was blocked in a period, and its cost."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from midwatch.model.access import Caller, Right
from midwatch.model.incidents import WORK, IncidentInfo
from midwatch.model.names import ONE_OFF_PREFIX
from midwatch.model.reports.overnight import (
    ONE_OFF_RUNS,
    SKIPS,
    NightProblem,
    Overnight,
    Result,
    Tally,
    TaskNight,
    cause,
    headline,
    notes,
    severity,
    yesterday_evening,
)
from midwatch.model.runs.run import Record, Status, no_files
from midwatch.model.units import format_money, format_seconds, format_time
from midwatch.records import incidents, notifications, run_stats, schedules, tasks, versions
from midwatch.records.database import Transaction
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


class _Trouble:
    """Runs are grouped before any list is cut, so that a frequent cause hides no other."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self._latest = deque[Record](maxlen=MAX_LISTED)
        self._latest_skips: dict[str, Record] = {}
        self.by_cause: dict[object, NightProblem] = {}

    def add(self, run: Record) -> None:
        if (found := cause(run, self._now)) is None:
            return
        if run["reason"] in SKIPS:
            self._latest_skips[run["task"]] = run
        else:
            self._latest.appendleft(run)
        task, time = _shown_as(run["task"]), run["scheduled_for"] or run["queued_at"]
        earlier = self.by_cause.pop((task, found), None)
        self.by_cause[task, found] = {
            "task": task,
            "count": earlier["count"] + 1 if earlier else 1,
            "first_at": earlier["first_at"] if earlier else time,
            "run": run,
            "notes": notes(run, self._now),
        }

    def newest(self) -> list[Record]:
        listed = [*self._latest, *self._latest_skips.values()]
        return sorted(listed, key=lambda run: run["queued_at"], reverse=True)[:MAX_LISTED]

    def worst(self) -> list[NightProblem]:
        """Each task's worst cause comes before any task's second."""
        ranked, seen = [], Counter[str]()
        newest_first = [*self.by_cause.values()][::-1]
        for problem in sorted(newest_first, key=lambda each: severity(each["run"])):
            ranked.append((seen[problem["task"]], problem))
            seen[problem["task"]] += 1
        return [problem for _, problem in sorted(ranked, key=lambda each: each[0])[:MAX_LISTED]]


def overnight(
    ctx: Context, caller: Caller, tenant_name: str, since: datetime | None = None
) -> Overnight:
    """The runs that ended since then or are still open. The default is yesterday evening in UTC."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    now, faults = ctx.now(), health.describe(ctx, caller)
    since = since or yesterday_evening(now)
    total, by_task, latest = _Sums(), defaultdict[str, _Sums](_Sums), dict[str, Run]()
    trouble, best, held = _Trouble(now), dict[str, Record](), list[Record]()
    with ctx.db.read() as tx:
        for run in run_stats.of_period(tx, tenant.id, since, now):
            if run.is_try:  # Its author saw how it ended.
                total.cost += run.model_cost
                continue
            total.add(run)
            by_task[run.task].add(run)
            latest[run.task] = run
            trouble.add(record := requests.record_of(run, tenant.name))
            if run.status in (Status.WAITING, Status.PAUSED):
                held.insert(0, record)
            elif run.status is Status.SUCCEEDED:
                name = _shown_as(run.task)
                best[name] = max(record, best.get(name, record), key=_produced)
        unapproved = [t.name for t in tasks.of_tenant(tx, tenant.id) if t.pending_digest]
        paused = sorted(schedules.paused_tasks(tx, tenant.id))
        failing = [each for each in notifications.channels_of(tx, tenant.id) if each.error]
        names = sorted(best, key=lambda n: (not best[n]["deliveries"], not best[n]["version"], n))
        night: Overnight = {
            "tenant": tenant.name,
            "since": format_time(since),
            "until": format_time(now),
            "headline": "",
            "total": total.tally(),
            "tasks": [_task_summary(by_task[name], latest[name]) for name in sorted(by_task)],
            "trouble": trouble.newest(),
            "trouble_count": sum(problem["count"] for problem in trouble.by_cause.values()),
            "problems": trouble.worst(),
            "problem_count": len(trouble.by_cause),
            "results": [_result(tx, name, best[name]) for name in names[:MAX_LISTED]],
            "waiting_count": len(held) + len(unapproved) + len(paused) + len(failing),
            "held": held[:MAX_LISTED],
            "unapproved": unapproved,
            "paused_schedules": paused,
            "failing_channels": [channels.info(tx, each) for each in failing],
            "faults": faults,
            "incidents": [
                _incident(each)
                for each in incidents.of_period(tx, tenant.id, WORK, since)[-MAX_LISTED:]
            ],
        }
    night["headline"] = headline(night)
    return night


def _shown_as(task: str) -> str:
    return ONE_OFF_RUNS if task.startswith(ONE_OFF_PREFIX) else task


def _produced(run: Record) -> bool:
    return bool(run["version"] or run["deliveries"])


def _result(tx: Transaction, task: str, run: Record) -> Result:
    made = versions.newest(tx, run_id=run["id"]) if run["version"] else None
    return {"task": task, "run": run, "paths": made.paths if made else []}


def _incident(incident: Incident) -> IncidentInfo:
    return {
        "began_at": format_time(incident.began_at),
        "ended_at": format_time(incident.ended_at) if incident.ended_at else None,
        "cause": incident.cause,
    }


def _task_summary(sums: _Sums, last: Run) -> TaskNight:
    return {"task": last.task, "last_run": last.id, "last_status": last.status, **sums.tally()}
