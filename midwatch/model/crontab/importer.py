"""Turns the jobs of a crontab into tasks, and says what will differ."""

import math
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import yaml

from midwatch.model.crontab.parse import Job, Remark, read_crontab
from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import is_public
from midwatch.model.network.hostnames import DEFAULT_PORTS, is_address, normal_host
from midwatch.model.text.escape import visible

_HEADER = """\
# Imported from a crontab. Unlike under cron, each task runs in a sandbox: it sees only its
# workspace and its `skill` folder, and reaches only the hosts in `allow`. It is stopped after
# 10 minutes (`timeout`), and is skipped while its last run goes on (`overlap`).
"""
_HOME = re.compile(r"(?<![\w/~=])~(?![\w~])|=~/|\$\{?HOME\b")
_URL = re.compile(r"\b(https?)://(?:[^\s/@'\"]*@)?([\w.-]+)(?::([0-9]{1,5}))?(?![\w.$:{-])")
_PATH = re.compile(r"(?<![^\s=<>'\"(;|&`])(?:~|\$HOME|\.)?/[\w.+-][\w./+-]*")
_IN_ANY_SANDBOX = re.compile(r"/(bin|usr/bin|dev|proc|tmp|workspace)(/.*)?")
# Where cron jobs in a container write to reach its log. A sandboxed job may not open these.
_CONTAINER_LOG = re.compile(
    r"(?<![\w./-])(?:/proc/(?:1|\$\([^()]*\)|`[^`]*`)/fd/([12])|/dev/console)(?![\w./-])"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)
_SHELLS = frozenset({"sh", "bash", "dash"})
# Setup commands and launchers, which make poor task names.
_SETUP_COMMANDS = frozenset(
    {"cd", "test", "[", "command", "sleep", "source", ".", "export", "umask"}
)
_WRAPPERS = {"env", "exec", "nice", "ionice", "nohup", "sudo", "timeout", "flock", "chronic"}
_LAUNCHERS = _SHELLS | _WRAPPERS | {"python", "python3", "php", "perl", "ruby", "node"}
_FILE_TOOLS = {"cat", "cp", "du", "echo", "find", "ls", "mv", "rm", "rsync", "run-parts", "touch"}
_TAKES_A_PATH = _SETUP_COMMANDS | _LAUNCHERS | _FILE_TOOLS
_SETTINGS = {
    "MAILTO": "Output is kept in the run's log and not mailed; `midwatch channel add` has "
    "failures sent to you.",
    "RANDOM_DELAY": "Runs start on time, with no random delay.",
    "TZ": "As under Debian's cron, TZ holds for the command and does not move the schedule; "
    "change `timezone` if it should.",
    "HOME": "The command starts in that folder only if the sandbox has it, and else in "
    "/workspace, where files are kept.",
}


@dataclass(frozen=True)
class Imported:
    task_file: str
    tasks: dict[str, dict[str, Any]]
    left_out: list[Remark]
    notes: list[Remark]


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Keep each value on one line, with whatever a reader could not see escaped."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def import_crontab(text: str, *, user_field: bool, timezone: str, user: str) -> Imported:
    """`timezone` and `user` are those of the machine where cron ran."""
    crontab, lines = read_crontab(text, user_field=user_field), text.split("\n")
    notes = [
        Remark(number, name, note)
        for number, name in crontab.settings
        if (note := _setting_note(name, lines[number - 1]))
    ]
    tasks: dict[str, dict[str, Any]] = {}
    blocks = []
    for job in crontab.jobs:
        name = _name(job, tasks)
        tasks[name] = _task(job, timezone, job.user or user)
        notes += [Remark(job.line, job.text, note) for note in _job_notes(job)]
        blocks.append(_block(name, tasks[name], job.comments))
    omitted = "".join(
        f"\n# Left out, line {remark.line}: {visible(remark.text.expandtabs(1))}\n"
        f"#   {visible(remark.reason)}\n"
        for remark in crontab.left_out
    )
    task_file = f"{_HEADER}tasks:{'' if tasks else ' {}'}\n" + "\n".join(blocks) + omitted
    return Imported(task_file, tasks, crontab.left_out, sorted(notes, key=lambda note: note.line))


def _task(job: Job, timezone: str, user: str) -> dict[str, Any]:
    # A list, since a string would run under `bash -eo pipefail` and stop where cron's goes on.
    command = [job.env.get("SHELL") or "/bin/sh", "-c", _script(job)]
    if job.stdin:
        command = ["/bin/sh", "-c", 'printf %s "$0" | "$@"', job.stdin, *command]
    if "HOME" in job.env:
        command = ["/bin/sh", "-c", 'cd 2>/dev/null; exec "$@"', "sh", *command]
    env = {}
    if _HOME.search(job.command):
        env["HOME"] = "/workspace"  # Under cron, a job starts in HOME, and its files persist.
    if "LOGNAME" in job.command:
        env["LOGNAME"] = user
    if job.timezone not in (None, timezone):
        env["TZ"] = timezone  # CRON_TZ moves the schedule, and not the command's clock.
    task = {
        "schedule": job.schedule,
        "timezone": job.timezone or timezone,
        "command": command,
        "env": env | {name: _to_run_log(value) for name, value in job.env.items()},
        "allow": [rule for rule, public in _hosts(job).items() if public],
    }
    return {key: value for key, value in task.items() if value}


def _script(job: Job) -> str:
    """Descriptors 8 and 9 stay the run's log in a pipeline or after a `>`; /dev/stdout does not."""
    return f"exec 8>&1 9>&2; {_to_run_log(job.command)}" if _container_logs(job) else job.command


def _to_run_log(text: str) -> str:
    return _CONTAINER_LOG.sub(lambda path: "/dev/fd/9" if path[1] == "2" else "/dev/fd/8", text)


def _container_logs(job: Job) -> list[str]:
    found = _CONTAINER_LOG.finditer("\n".join([job.command, *job.env.values()]))
    return list(dict.fromkeys(path[0] for path in found))


def _hosts(job: Job) -> dict[str, bool]:
    """A rule for each URL that the job names, and whether its host may be a public one."""
    used = [value for name, value in job.env.items() if name in job.command]
    rules = {}
    for scheme, name, port in _URL.findall(" ".join([job.command, *used])):
        with suppress(Invalid):
            host = normal_host(name)
            usual = not port or int(port) == DEFAULT_PORTS[scheme]
            rule = f"{scheme}://{host}" if usual else f"{scheme}://{host}:{port}"
            public = is_public(host) if is_address(host) else "." in host
            rules[host if scheme == "https" and usual else rule] = public
    return rules


def _setting_note(name: str, line: str) -> str | None:
    value = line.partition("=")[2].strip().strip("\"'")
    if _SECRET.search(name):
        return (
            f"If {name} is a secret, store it with `midwatch secret set` and take it out of `env`."
        )
    if name == "SHELL" and value.rpartition("/")[2] not in _SHELLS:
        return f"The default image has no {value}; name an `image` that has it."
    return _SETTINGS.get(name) if value else None


def _job_notes(job: Job) -> Iterator[str]:
    if logs := _container_logs(job):
        yield f"A job cannot write to {' or '.join(logs)}; that output now goes to the run's log."
    found = dict.fromkeys(_PATH.findall(_to_run_log(job.command)))
    if paths := [path for path in found if not _IN_ANY_SANDBOX.fullmatch(path)]:
        yield (
            f"The sandbox does not see this machine's {', '.join(paths)}; put code in a `skill` "
            "folder and data in the workspace, and change the paths."
        )
    for rule in (rule for rule, public in _hosts(job).items() if not public):
        yield f"{rule} is not a public host; the operator can map a name to it in EGRESS_HOSTS."
    if job.user:
        yield f"It runs as the sandbox's unprivileged user, not as {job.user}."
    elif (bare := re.match(r"([a-z_][\w-]*)\s+/", job.command)) and bare[1] not in _TAKES_A_PATH:
        yield f"If {bare[1]} is a user and not a command, import again with --system."
    if job.stdin:
        yield "As under cron, the first % ends the command, and the rest is its standard input."


def _name(job: Job, taken: Container[str]) -> str:
    program = next(_programs(job.command), "job")
    base = re.sub(r"[^a-z0-9]+", "-", program.lower())[:48].strip("-") or "job"
    names = (base if number == 1 else f"{base}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)


def _programs(command: str) -> Iterator[str]:
    """The programs and scripts that the command runs, as candidates for the task's name."""
    for part in re.split(r"[;&|(){}]+", command):
        words = [word.strip("\"'").rpartition("/")[2] for word in part.split()]
        if words and words[0] not in _SETUP_COMMANDS:
            plain = (word for word in words if re.fullmatch(r"[A-Za-z][\w.-]*", word))
            for word in plain:
                if word not in _LAUNCHERS and not word.endswith(".lock"):
                    yield re.sub(r"\.[a-z]{2,4}$", "", word)


def _block(name: str, task: dict[str, Any], comments: tuple[str, ...]) -> str:
    text = yaml.dump(
        {name: task},
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=math.inf,
    )
    lines = [*(visible(comment.expandtabs()) for comment in comments), *text.split("\n")]
    return "\n".join(line and f"  {line}" for line in lines)
