"""Audit entries as sentences for people to read."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from midwatch.model.audit.entry import Entry
from midwatch.model.network.egress_log import NO_SETTINGS
from midwatch.model.runs.run import WANTS
from midwatch.model.text.escape import visible
from midwatch.model.units import pluralize

Detail = Mapping[str, Any]

_TRIGGERS = {
    "api": "on request",
    "try": "as a try",
    "schedule": "as it was due",
    "after": "as the task before it succeeded",
    "temporal": "on request from Temporal",
    "backfill": "as part of a backfill",
    "webhook": "on a webhook request",
    "files": "as watched files changed",
}
_STEPS = {
    "provision": "Gave attempt {attempt} a fresh sandbox on the host {host}.",
    "sync_in": "Put the skill and the workspace's files into the sandbox.",
    "issue_token": "Issued the token {token_id}.",
    "execute": "The job ended.",
    "sync_out": "Took the job's changes out of the sandbox.",
    "destroy": "Revoked the token and destroyed the sandbox.",
}


def describe_entry(entry: Entry) -> str:
    """One line, with control characters escaped. A kind with no template is shown as JSON."""
    template = _TEMPLATES.get(entry["kind"], "")
    if (entry["kind"], entry["actor"]) == ("gate.denied", "gate_timeout"):
        template = _gate("Nobody answered in time, so the job was not allowed to")
    try:
        text = (
            template(entry["detail"])
            if callable(template)
            else template.format_map(entry["detail"])
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        text = ""  # The entry is from another release, or was tampered with.
    return visible(text or f"{entry['kind']} {json.dumps(entry['detail'], ensure_ascii=False)}")


def needs_attention(entry: Entry) -> bool:
    detail = entry["detail"]
    return (
        entry["kind"] in ("gate.denied", "files.rejected", "syscall.lost", "audit.broken")
        or detail.get("decision") == "denied"
        or detail.get("status") in ("failed", "refused")
    )


def _revision(detail: Detail) -> str:
    return f"revision {detail['digest'].removeprefix('sha256:')[:12]} of {detail['task']}"


def _if(detail: Detail, key: str, template: str) -> str:
    """`template` filled with the value, or an empty string if there is no value."""
    value = detail.get(key)
    if value is None or value in ("", []):
        return ""
    return template.format(", ".join(value) if isinstance(value, list) else value)


def _ended(detail: Detail) -> str:
    verb = "" if detail["status"] in ("succeeded", "failed") else "was "
    how = _if(detail, "exit_code", " with exit code {}") if detail["exit_code"] else ""
    why = "" if detail["reason"] == "exit_code" else _if(detail, "reason", " ({})")
    return f"The run {verb}{detail['status']}{how}{why}."


def _restricted(detail: Detail) -> str:
    parts = (
        _if(detail, "deny", "denied {}"),
        _if(detail, "revoke", "revoked {}"),
        _if(detail, "budget", "set the budget to ${}"),
    )
    return f"Restricted the run: {'; '.join(filter(None, parts))}{_if(detail, 'why', ', as {}')}."


def _request(detail: Detail) -> str:
    rule = _if(detail, "rule", " by the rule {}")
    if detail.get("reason") == NO_SETTINGS:
        return f"Was told that a shared key has no settings, for {detail['request']}."
    if detail["decision"] == "declined":
        return f"Was told to use HTTP in place of a WebSocket for {detail['request']}."
    if detail["decision"] == "denied":
        return f"Was refused {detail['request']} ({detail['reason'].replace('_', ' ')}{rule})."
    return (
        f"Sent {detail['request']}{_if(detail, 'secrets', ' with {}')}, allowed{rule}"
        f"{_if(detail, 'gate', ' and the {} gate')}{_if(detail, 'status', '; the answer was {}')}"
        f"{_if(detail, 'reason', ' ({})')}."
    )


def _tool_call(detail: Detail) -> str:
    tool = f"the tool {detail['tool']} of the MCP server {detail['server']}"
    if detail["decision"] == "denied":
        return f"Was refused {tool} ({detail['reason'].replace('_', ' ')})."
    return (
        f"Called {tool}{_if(detail, 'secrets', ' with {}')}"
        f"{_if(detail, 'gate', ', allowed at the {} gate')}{_if(detail, 'reason', ' ({})')}."
    )


def _gate(opening: str) -> Callable[[Detail], str]:
    return lambda detail: f"{opening} {WANTS[detail['kind']]}: {detail['detail']}"


def _committed(detail: Detail) -> str:
    more = detail["added"] + detail["changed"] + detail["deleted"] - len(detail["paths"])
    return (
        f"Saved version {detail['version']} of {detail['workspace']}{_if(detail, 'paths', ': {}')}"
        + (f", and {more} more." if more > 0 else ".")
    )


def _pruned(detail: Detail) -> str:
    logs = f" and {pluralize(detail['logs'], 'log')}" if detail.get("logs") else ""
    return f"Pruned {pluralize(detail['versions'], 'version')}{logs} older than {detail['keep']}."


def _call(action: str) -> Callable[[Detail], str]:
    def describe(detail: Detail) -> str:
        who = detail.get("program", "A process")
        return f"{who} {action.format_map(detail)}{_if(detail, 'error', ', which failed ({})')}"

    return describe


def _totals(detail: Detail) -> str:
    counts = ", ".join(
        f"{n} {detail[n]}" for n in ("programs", "connections", "writes", "removals")
    )
    if detail["unlisted"]:
        counts += f"; {pluralize(detail['unlisted'], 'is', 'are')} not listed"
    if detail["dropped"]:
        counts += f"; the tracer dropped {pluralize(detail['dropped'], 'event')}"
    return f"In all: {counts}."


def _pairs(detail: Detail) -> str:
    return ", ".join(f"{name} ({value})" for name, value in detail.items())


_TEMPLATES: dict[str, str | Callable[[Detail], str]] = {
    "task.applied": lambda d: f"Applied {_revision(d)}.",
    "task.approved": lambda d: f"Approved {_revision(d)}.",
    "task.tried": lambda d: (
        f"Approved {_revision(d)} for one try"
        f"{', with a shell' * d['shell']}{', to learn its permissions' * d['learn']}."
    ),
    "task.revoked": "Withdrew the approval of {task}.",
    "task.removed": "Removed the task {task}.",
    "dependencies.update": "Asked for the dependencies of {task} to be resolved again.",
    "dependencies.installed": lambda d: (
        f"Installed {pluralize(d['packages'], 'package')} for {d['task']}, from "
        f"{_pairs(d['requests']) or 'its skill'}{_if(d, 'secrets', ', with {}')}"
        f"{_if(d, 'denied', '; denied {}')}."
    ),
    "dependencies.failed": "Did not install the dependencies of {task}. {message}",
    "schedule.paused": "Paused the schedule of {task}.",
    "schedule.resumed": "Resumed the schedule of {task}.",
    "backfill.started": lambda d: (
        f"Started a backfill of {d['task']} from {d['first']} to {d['last']}, "
        f"with {pluralize(d['times'], 'time')}."
    ),
    "backfill.cancelled": "Cancelled the backfill of {task} from {first} to {last}.",
    "backfill.ended": "The backfill of {task} ended: {summary}",
    "webhook.shown": "Was shown the webhook secret of {task}.",
    "webhook.rotated": "Replaced the webhook secret of {task}.",
    "trigger.loop": "Did not start {task} again, as its file trigger is part of a loop.",
    "run.admitted": lambda d: (
        f"Started {_revision(d)} {_TRIGGERS[d['trigger']]}; {d['approved_by']} had approved it."
    ),
    "run.step": lambda d: _STEPS[d["step"]].format_map(d),
    "run.retried": "Attempt {attempt} failed ({reason}); the next follows in {delay}.",
    "run.paused": lambda d: d.get("why") or "Paused the run.",
    "run.resumed": "Resumed the run.",
    "run.restricted": _restricted,
    "run.narrowed": lambda d: (
        f"After {d['after']}, allowed {_if(d, 'allow', 'only {}') or 'nothing'}."
    ),
    "run.stopped": lambda d: f"Stopped the run{_if(d, 'reason', ' ({})')}.",
    "run.delivered": lambda d: (
        f"Queued {', '.join(['the output'] * d['output'] + d['files'])} for {', '.join(d['to'])}."
    ),
    "run.ended": _ended,
    "run.undone": "Undid the run's changes, in version {version}.",
    "gate.asked": _gate("Held the job, which wants to"),
    "gate.allowed": _gate("Allowed the job to"),
    "gate.denied": _gate("Did not allow the job to"),
    "request": _request,
    "request.summary": lambda d: f"More requests, only counted: {_pairs(d['counts'])}.",
    "mcp.call": _tool_call,
    "syscall.exec": "Ran {command}",
    "syscall.write": _call("opened {path} for writing"),
    "syscall.connect": _call("connected to {address}"),
    "syscall.remove": lambda d: f"{d.get('program', 'A process')} removed files.",
    "syscall.calls": lambda d: (
        f"Made {pluralize(len(d['calls']), 'system call')}, which --json lists."
    ),
    "syscall.totals": _totals,
    "syscall.lost": "{message}",
    "files.committed": _committed,
    "files.rejected": lambda d: f"Had changes rejected ({d['count']}): {', '.join(d['paths'])}.",
    "files.pruned": _pruned,
    "retention.runs": lambda d: (
        f"Removed {pluralize(d['runs'], 'run')} older than the tier's keep_runs of {d['keep']}."
    ),
    "secret.set": lambda d: f"Set the secret {d['name']}{_if(d, 'hosts', ' for {}')}.",
    "secret.removed": "Removed the secret {name}.",
    "secret.rotated": "Stored the new refresh token of {name}.",
    "key.created": "Made the key {key}, with the role {role}.",
    "key.revoked": "Revoked the key {key}.",
    "channel.added": "Added the channel {channel} ({service}).",
    "channel.removed": "Removed the channel {channel}.",
    "tenant.created": "Created the tenant {name} on the tier {tier}.",
    "tenant.changed": lambda d: f"Changed the tenant's {_pairs(d)}.",
    "tenant.removed": "Removed the tenant {name}.",
    "tenant.recovered": "Recovered the tenant {name} from the bucket.",
    "master_key.rotated": "Rotated the master key.",
    "console.signed_in": "Signed in to the console with a {by}.",
    "audit.broken": lambda d: (
        f"Found that the audit log of {pluralize(d['anchored'], 'entry', 'entries')} "
        "was cut or replaced."
    ),
}
