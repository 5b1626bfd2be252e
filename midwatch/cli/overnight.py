"""Formats the overnight report for a terminal."""

from collections.abc import Iterator

from midwatch.cli.framework import local_time, table
from midwatch.model.incidents import IncidentInfo
from midwatch.model.reports.overnight import NightProblem, Overnight, Result, Tally, time_of
from midwatch.model.runs.run import Status
from midwatch.model.text.escape import visible
from midwatch.model.units import pluralize

_COLUMNS = ("task", "runs", "last", "files", "blocked", "sandbox", "models")


def report(night: Overnight) -> Iterator[str]:
    total, since = night["total"], local_time(night["since"])
    if total["runs"]:
        runs = pluralize(total["runs"], "run")
        yield f"{night['headline']} Since {since}: {runs}; {_statuses(total)}."
    else:
        yield f"{night['headline']} There has been no run since {since}."
    rows = [(t["task"], _statuses(t), t["last_status"], *_sums(t)) for t in night["tasks"]]
    if len(rows) > 1:
        rows.append(("total", str(total["runs"]), "", *_sums(total)))
    yield from _section("Midwatch has a fault now", night["faults"])
    yield from _section("Work was held up", [_incident(each) for each in night["incidents"]])
    yield from _section("Waiting for you", list(_waiting(night)))
    yield from _section("Trouble (`midwatch show RUN` has more)", list(_problems(night)))
    yield from _section("Results", table((), map(_result, night["results"])))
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
    blocked = {"request": tally["requests_denied"], "write": tally["files_rejected"]}
    return (
        "+{} ~{} -{}".format(*files) if any(files) else "-",
        ", ".join(pluralize(count, noun) for noun, count in blocked.items() if count) or "-",
        f"{float(tally['sandbox_seconds']):.1f}s",
        f"${tally['model_cost_usd']}" if float(tally["model_cost_usd"]) else "-",
    )


def _problems(night: Overnight) -> Iterator[str]:
    problems = night["problems"]
    rows = table((), map(_problem, problems))
    for row, problem in zip(rows, problems, strict=True):
        yield row
        if message := problem["run"]["message"]:
            yield f"  {visible(message)}"
    if unlisted := night["trouble_count"] - sum(problem["count"] for problem in problems):
        yield f"and {unlisted} more; `midwatch runs` lists them"


def _problem(problem: NightProblem) -> tuple[object, ...]:
    run, count = problem["run"], problem["count"]
    reason = f"exit code {run['exit_code']}" if run["reason"] == "exit_code" else run["reason"]
    outcome = ", ".join(
        [f"{run['status']}: {reason}" if reason else run["status"], *problem["notes"]]
    )
    times = f" ({count} times since {local_time(problem['first_at'])})" if count > 1 else ""
    due = local_time(time_of(run))
    return run["id"], due, problem["task"], outcome + times


def _result(result: Result) -> tuple[str, ...]:
    run, paths = result["run"], result["paths"]
    more = run["files"]["added"] + run["files"]["changed"] + run["files"]["deleted"] - len(paths)
    files = ", ".join(paths) + f" and {more} more" * (more > 0) if paths else "no file changed"
    sent = ", ".join(d["channel"] for d in run["deliveries"] if d["status"] == "sent")
    return run["id"], result["task"], files + (sent and f"; sent to {sent}")
