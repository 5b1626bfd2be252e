"""Formats a run's record for a terminal."""

import json
from collections.abc import Iterator, Mapping

from midwatch.cli.framework import Invocation, local_time, table
from midwatch.model.runs.run import Delivery, Reason, Record, went_well
from midwatch.model.units import pluralize

FAILURE = 125  # Midwatch itself refused or failed, not the job.
_TIMEOUT = 124
_SHOWN_PATHS = 10
_JOB_EXITED = (Reason.EXIT_CODE, Reason.GATE_DENIED, Reason.BUDGET)


def exit_code(record: Record) -> int:
    if went_well(record["status"], record["reason"]):
        return 0
    if record["reason"] == Reason.TIMEOUT:
        return _TIMEOUT
    if record["reason"] in _JOB_EXITED and record["exit_code"]:
        return record["exit_code"]
    return FAILURE


def state(record: Record) -> str:
    return record["status"] + (f" ({record['reason']})" if record["reason"] else "")


def file_counts(counts: Mapping[str, object]) -> str:
    """Such as `2 added, 1 deleted`. Empty if no file changed."""
    kinds = ("added", "changed", "deleted")
    return ", ".join(f"{counts[kind]} {kind}" for kind in kinds if counts[kind])


def changes(record: Record) -> str | None:
    text = file_counts(record["files"])
    if record["version"]:
        return f"version {record['version']} of {record['workspace']}" + (text and f": {text}")
    return f"{text}, but not committed" if text else None


def summary(cli: Invocation, record: Record) -> Iterator[str]:
    """What `run` says when the job is over."""
    took = f" after {record['usage']['sandbox_seconds']} s" if record["started_at"] else ""
    line = f"Run {record['id']}: {state(record)}{took}"
    yield "; ".join(filter(None, (line, changes(record)))) + "."
    if record["message"]:
        yield record["message"]
    yield from _notes(cli, record)


def details(cli: Invocation, record: Record) -> Iterator[str]:
    usage, egress = record["usage"], record["egress"]
    tokens = (
        f"{usage['input_tokens']} tokens in, {usage['output_tokens']} out, "
        f"${usage['model_cost_usd']}; see `midwatch calls` and `midwatch transcript`"
    )
    fields = {
        "run": record["id"],
        "task": record["task"],
        "status": state(record),
        "message": record["message"],
        "exit code": record["exit_code"],
        "trigger": record["trigger"],
        "revision": record["digest"],
        "dependencies": record.get("dependencies_digest"),
        "attempts": record["attempts"],
        "due": local_time(record["scheduled_for"]),
        "queued": local_time(record["queued_at"]),
        "started": local_time(record["started_at"]),
        "finished": local_time(record["finished_at"]),
        "files": changes(record) or "no change",
        "requests": f"{egress['allowed']} allowed, {egress['denied']} denied",
        "sandbox": f"{usage['sandbox_seconds']} s",
        "model": tokens if usage["input_tokens"] or usage["output_tokens"] else None,
        "workflow": record["workflow_id"],
    }
    yield from table((), (field for field in fields.items() if field[1] is not None))
    yield from _notes(cli, record)


def _notes(cli: Invocation, record: Record) -> Iterator[str]:
    if record["digest"] and record["pending_digest"]:
        yield (
            f"This ran the approved revision. A newer one waited: midwatch review {record['task']}"
        )
    yield from (f"Warning: {warning}" for warning in record["warnings"])
    yield from map(_delivery, record.get("deliveries", ()))
    paths = [
        *(f"Conflict: {path}" for path in record["files"]["conflicts"]),
        *(f"Not kept ({item['reason']}): {item['path']}" for item in record["files"]["rejected"]),
    ]
    yield from paths[:_SHOWN_PATHS]
    if len(paths) > _SHOWN_PATHS:
        more = pluralize(len(paths) - _SHOWN_PATHS, "more path")
        yield f"And {more}: midwatch show {record['id']} --json"
    for denial in cli.client.egress.denials(record["id"]) if record["egress"]["denied"] else ():
        times = f" ({denial['count']} times)" if denial["count"] > 1 else ""
        yield f"Denied{times}: {denial['request']} ({denial['reason']})"
        if denial["allow"]:
            yield f"  To permit it, add to the task: allow: [{json.dumps(denial['allow'])}]"
        if remedy := denial.get("remedy"):
            yield f"  {remedy}"


def _delivery(delivery: Delivery) -> str:
    verb = {
        "pending": "Delivering",
        "sent": "Delivered",
        "failed": "Not delivered",
        "not_sent": "Would deliver",
    }
    parts = ["the output"] * delivery["output"] + [
        file["path"] + (f" ({file['sent_as']})" if file["sent_as"] else "")
        for file in delivery["files"]
    ]
    error = f"; {delivery['error']}" if delivery["error"] else ""
    return f"{verb[delivery['status']]} to {delivery['channel']}: {', '.join(parts)}{error}"
