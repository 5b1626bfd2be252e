"""Validation of a task as a whole, and the digest by which it is approved."""

import hashlib
import json
from collections.abc import Callable, Mapping
from datetime import timedelta

from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.files import scope
from midwatch.model.names import ONE_OFF_PREFIX, check_name
from midwatch.model.network import policy
from midwatch.model.runs import agent_job, deliveries, expectations
from midwatch.model.schedules import cron
from midwatch.model.task import TaskSpec
from midwatch.model.triggers import files as file_triggers
from midwatch.model.units import KiB, MiB, format_size

MIN_MEMORY = 64 * MiB
MAX_VALUE = 64 * KiB  # Linux refuses to start a program with an argument or variable of 128 KiB.
MAX_PARAMS = 128 * KiB

_RESERVED_PREFIX = "MIDWATCH_"
_SHORT_DIGEST_LENGTH = 12


def digest_of(spec: TaskSpec, skill: str | None) -> str:
    # Defaults are left out, so that a key added by a later release changes no digest.
    keys = spec.model_dump(mode="json", exclude_defaults=True)
    return (
        "sha256:" + hashlib.sha256(json.dumps([keys, skill], sort_keys=True).encode()).hexdigest()
    )


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:_SHORT_DIGEST_LENGTH]


def check_spec(spec: TaskSpec) -> None:
    for check in _CHECKS:
        check(spec)


def spec_errors(spec: TaskSpec, *more: Callable[[TaskSpec], object]) -> list[str]:
    """The message of each check that fails, where `check_spec` raises the first."""
    errors = []
    for check in (*_CHECKS, *more):
        try:
            check(spec)
        except (Invalid, OverLimit) as error:
            errors.append(str(error))
    return errors


def check_task_name(name: str) -> None:
    if check_name("task", name).startswith(ONE_OFF_PREFIX):
        raise Invalid(f"Names like {name} are reserved for one-off runs; choose another.")


def check_params(spec: TaskSpec, params: Mapping[str, str]) -> None:
    for name in params:
        if name not in spec.params:
            declared = ", ".join(spec.params) or "none"
            raise Invalid(
                f"The task has no parameter {name[:80]!r} (it has {declared}); "
                "declare it under `params`, and approve the task again."
            )
    _check_values(params)
    # They travel in the workflow's input, and again in each `admit`.
    if len(json.dumps(dict(params))) > MAX_PARAMS:
        raise Invalid(
            f"The parameters are over {format_size(MAX_PARAMS)} as JSON; put the data in a file."
        )


def _check_command(spec: TaskSpec) -> None:
    words = [spec.command] if isinstance(spec.command, str) else spec.command
    if not words or not words[0].strip():
        raise Invalid("`command` is empty; say what to run.")
    _check_values({"`command`": " ".join(words), "`prompt`": spec.prompt or ""})


def _check_limits(spec: TaskSpec) -> None:
    if spec.memory < MIN_MEMORY:
        raise Invalid(
            f"`memory` is too small for a sandbox; give {format_size(MIN_MEMORY)} or more."
        )
    for key, duration in (("timeout", spec.timeout), ("gate_timeout", spec.gate_timeout)):
        if duration < timedelta(seconds=1):
            raise Invalid(f"`{key}` is under a second; give 1s or more.")
    if spec.schedule and spec.after:
        raise Invalid("`after` and `schedule` both say when to run; keep one of them.")


def _check_variables(spec: TaskSpec) -> None:
    seen: dict[str, str] = {}
    for key, names in (("env", spec.env), ("params", spec.params), ("secrets", spec.secrets)):
        for name in names:
            if name.startswith(_RESERVED_PREFIX):
                raise Invalid(f"`{key}` has {name}, but that prefix is reserved; rename it.")
            if seen.setdefault(name, key) != key:
                raise Invalid(f"`{key}` has {name}, and so has `{seen[name]}`; keep one of them.")
    _check_values(spec.env | spec.params)


def _check_values(values: Mapping[str, str]) -> None:
    for name, value in values.items():
        encoded = value.encode(errors="replace")
        if len(encoded) > MAX_VALUE or "\0" in value or encoded.decode() != value:
            raise Invalid(
                f"{name} must be text of at most {format_size(MAX_VALUE)} with no NUL in it; "
                "put anything else in a file."
            )


_CHECKS: tuple[Callable[[TaskSpec], None], ...] = (
    _check_command,
    agent_job.check_task,
    _check_limits,
    _check_variables,
    policy.check_task,
    cron.check_task,
    scope.check_task,
    expectations.check_task,
    deliveries.check_task,
    file_triggers.check_task,
)
