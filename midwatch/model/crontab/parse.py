"""Reads a crontab as Debian's cron does, with cronie's `CRON_TZ`."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from midwatch.model.errors import Invalid
from midwatch.model.names import check_variable
from midwatch.model.schedules.cron import read_expression, read_timezone

_SETTING = re.compile(r"""(["']?)([^\s="'*@]+)\1\s*=\s*(.*)""")
# cronie takes a leading dash to mean that the job is not to be logged.
_JOB = re.compile(r"-?(@\S*|[0-9*]\S*(?:\s+\S+){4})(?:\s+(.*))?")
# What a day-of-week or year field can hold. No command starts like this.
_EXTRA_FIELD = re.compile(
    r"(?:[0-9*?,/#-]|(?<=[0-9])L|(?:sun|mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?)(?:day)?)+",
    re.IGNORECASE,
)
_USER = re.compile(r"([A-Za-z_][\w.-]*\$?)\s+(.+)")
_SYSTEM_HEADER = re.compile(r"#.*(\bdow\s+user|\*\s+user-name)\s+command")
_SYSTEM_USERS = frozenset({"root", "www-data", "nobody", "daemon"})
_COMMAND = re.compile(r"((?:\\.?|[^\\%])*)(?:%(.*))?")


@dataclass(frozen=True)
class Remark:
    line: int
    text: str  # The line itself.
    reason: str


@dataclass(frozen=True)
class Job:
    line: int
    text: str
    comments: tuple[str, ...]  # Those right above it.
    schedule: str
    timezone: str | None
    user: str | None
    command: str
    stdin: str
    env: dict[str, str]


@dataclass
class Crontab:
    jobs: list[Job] = field(default_factory=list)
    settings: list[tuple[int, str]] = field(default_factory=list)  # Line and name.
    left_out: list[Remark] = field(default_factory=list)


def has_user_field(text: str, path: str) -> bool:
    """Whether this looks like `/etc/crontab` or a file of `/etc/cron.d`."""
    if PurePath(path).parts[-2:] == ("etc", "crontab") or PurePath(path).parent.name == "cron.d":
        return True
    jobs = [_JOB.fullmatch(line.strip()) for line in text.split("\n")]
    users = [_USER.fullmatch(job[2]) for job in jobs if job and job[2] and not _extra_field(job)]
    named = any(user and user[1] in _SYSTEM_USERS for user in users)
    return all(users) and (named or bool(_SYSTEM_HEADER.search(text)))


def read_crontab(text: str, *, user_field: bool) -> Crontab:
    crontab = Crontab()
    env: dict[str, str] = {}
    comments: list[str] = []
    for number, raw in enumerate(text.split("\n"), 1):
        # Space at a command's end stays: after a backslash or a % it means something.
        line = raw.lstrip()
        if line.startswith("#"):
            comments.append(line.rstrip())
            continue
        try:
            if "\0" in line:
                raise Invalid("It holds a NUL character; remove that.")
            if setting := _SETTING.fullmatch(line.rstrip()):
                env[_variable(setting[2])] = _unquoted(setting[3])
                crontab.settings.append((number, setting[2]))
            elif line:
                crontab.jobs.append(_job(number, line, tuple(comments), env, user_field))
        except Invalid as error:
            crontab.left_out.append(Remark(number, line.rstrip(), str(error)))
        comments = []
    return crontab


def split_command(text: str) -> tuple[str, str]:
    """The command, and its standard input: what follows the first % that has no backslash."""
    match = _COMMAND.match(text)
    assert match, "the pattern matches any text"
    command = re.sub(r"\\([%\\])", r"\1", match[1])
    escapes = {"%": "\n", "\\%": "%"}
    stdin = re.sub(r"\\.|%", lambda found: escapes.get(found[0], found[0]), match[2] or "")
    return command, stdin if not stdin or stdin.endswith("\n") else stdin + "\n"


def _job(
    number: int, line: str, comments: tuple[str, ...], env: dict[str, str], user_field: bool
) -> Job:
    match = _JOB.fullmatch(line)
    if match is None:
        raise Invalid(
            "It is neither a job, with five time fields and a command, nor NAME=value; "
            "cron has no `export`, and no line continuation."
        )
    schedule, rest, user = " ".join(match[1].split()), match[2] or "", None
    if schedule.lower() == "@reboot":
        raise Invalid(
            "@reboot is not a time; have systemd call `midwatch run` at boot, or give a schedule."
        )
    if _extra_field(match):
        raise Invalid(
            "It has more than five time fields, so it starts with a seconds field or ends with a "
            "year, and cron has neither; remove that field."
        )
    read_expression(schedule)
    if user_field:
        user, rest = named.groups() if (named := _USER.fullmatch(rest)) else (None, "")
    command, stdin = split_command(rest)
    if not command.strip():
        raise Invalid(f"It has no {'user and ' if user_field else ''}command; add that.")
    if not command.rstrip().endswith("\\"):
        command = command.rstrip(" \t")
    variables = dict(env)
    zone = variables.pop("CRON_TZ", None)
    timezone = read_timezone(zone) if zone else None
    return Job(number, line.rstrip(), comments, schedule, timezone, user, command, stdin, variables)


def _extra_field(job: re.Match[str]) -> bool:
    """Whether the schedule goes on where the command should start, as in Quartz or Spring."""
    words = (job[2] or "").split(maxsplit=1)
    return not job[1].startswith("@") and any(map(_EXTRA_FIELD.fullmatch, words[:1]))


def _variable(name: str) -> str:
    if name.startswith("MIDWATCH_"):
        raise Invalid("Midwatch sets the MIDWATCH_ variables itself; rename this one.")
    return check_variable(name)


def _unquoted(value: str) -> str:
    """Cron expands nothing, and takes a # for part of the value."""
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if quoted else value
