"""Formats the overnight report for a terminal."""

from collections.abc import Iterator

from midwatch.cli.framework import local_time, table
from midwatch.model.incidents import IncidentInfo
from midwatch.model.notifications import pluralize
from midwatch.model.reports.overnight import Overnight, Tally
from midwatch.model.runs.run import Record, Status

_COLUMNS = ("task", "runs", "last", "files", "blocked", "sandbox", "models")


def report(night: Overnight) -> Iterator[str]:
    total, since = night["total"], local_time(night["since"])
    if total["runs"]:
        yield f"Since {since}: {pluralize(total['runs'], 'run')}; {_statuses(total)}."
    else:
        yield f"Nothing has run since {since}."
    trouble = [
        (
            run["id"],
            local_time(run["scheduled_for"] or run["queued_at"]),
            run["task"],
            _outcome(run),
        )
        for run in night["trouble"]
    ]
    unlisted = night["trouble_count"] - len(trouble)
    more = [f"and {unlisted} more; `midwatch runs` lists them"] if unlisted else []
    rows = [(t["task"], _statuses(t), t["last_status"], *_sums(t)) for t in night["tasks"]]
    if len(rows) > 1:
        rows.append(("total", str(total["runs"]), "", *_sums(total)))
    yield from _section("Midwatch has a fault now", night["faults"])
    yield from _section("Work was held up", [_incident(each) for each in night["incidents"]])
    yield from _section("Waiting for you", list(_waiting(night)))
    yield from _section("Trouble (`midwatch show RUN` has more)", table((), trouble) + more)
    yield from _section("By task", table(_COLUMNS, rows))


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _incident(incident: IncidentInfo) -> str:
    began, ended = local_time(incident["began_at"]), incident["ended_at"]
    period = f"From {began} to {local_time(ended)}" if ended else f"Since {began}"
    return f"{period}: {incident['cause']}"


def _waiting(night: Overnight) -> Iterator[str]:
    for run in night["held"]:
        if run["status"] == Status.WAITING:
            yield f"{run['task']} is at a gate: midwatch gates"
        else:
            yield f"{run['task']} is paused: midwatch resume {run['id']}"
    for task in night["unapproved"]:
        yield f"{task} has a revision to approve: midwatch approve {task}"
    for task in night["paused_schedules"]:
        yield f"{task} has its schedule paused: midwatch schedule resume {task}"
    for channel in night["failing_channels"]:
        yield f"The channel {channel['name']} fails: {channel['error']}"


def _statuses(tally: Tally) -> str:
    return ", ".join(f"{tally['statuses'][s]} {s}" for s in Status if s in tally["statuses"])


def _sums(tally: Tally) -> tuple[str, str, str, str]:
    files = (tally["files_added"], tally["files_changed"], tally["files_deleted"])
    blocked = _counted({"request": tally["requests_denied"], "write": tally["files_rejected"]})
    return (
        "+{} ~{} -{}".format(*files) if any(files) else "-",
        ", ".join(blocked) or "-",
        f"{float(tally['sandbox_seconds']):.1f}s",
        f"${tally['model_cost_usd']}" if float(tally["model_cost_usd"]) else "-",
    )


def _outcome(run: Record) -> str:
    reason = f"exit code {run['exit_code']}" if run["reason"] == "exit_code" else run["reason"]
    counts = {
        "denied request": run["egress"]["denied"],
        "rejected write": len(run["files"]["rejected"]),
        "conflict": len(run["files"]["conflicts"]),
    }
    return ", ".join([f"{run['status']}: {reason}" if reason else run["status"], *_counted(counts)])


def _counted(numbers: dict[str, int]) -> list[str]:
    return [pluralize(number, noun) for noun, number in numbers.items() if number]
