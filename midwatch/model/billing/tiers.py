"""Tiers: the limits on a tenant's runs."""

import tomllib
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.fields import Duration, Size
from midwatch.model.names import check_name, nearest
from midwatch.model.task import TaskSpec
from midwatch.model.units import GiB, MiB, format_duration, format_size, pluralize

_Count = Annotated[int, Field(ge=0, le=10**15)]


class Tier(BaseModel):
    """A limit of None means unlimited."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    runs_per_month: _Count | None = None
    concurrent_runs: Annotated[_Count, Field(ge=1)] | None = None
    max_timeout: Duration | None = None
    max_memory: Size | None = None
    cpus: Annotated[float, Field(ge=0.01, le=4096)] | None = None
    disk: Size | None = None
    storage: Size | None = None
    shared_spend_per_month: Annotated[Decimal, Field(ge=0, le=10**9)] | None = None
    max_tasks: _Count | None = None
    max_queued_runs: Annotated[_Count, Field(ge=1)] | None = None
    keep_runs: Duration | None = None
    keep_versions: Duration | None = None


LIMITS = tuple(key for key in Tier.model_fields if key != "name")

BUILT_IN = {
    tier.name: tier
    for tier in (
        Tier(
            name="free",
            runs_per_month=100,
            concurrent_runs=1,
            max_timeout=timedelta(minutes=10),
            max_memory=512 * MiB,
            cpus=1,
            disk=2 * GiB,
            storage=1 * GiB,
            shared_spend_per_month=Decimal(1),
            max_tasks=100,
            max_queued_runs=100,
        ),
        Tier(
            name="pro",
            runs_per_month=5000,
            concurrent_runs=5,
            max_timeout=timedelta(hours=2),
            max_memory=2 * GiB,
            cpus=2,
            disk=20 * GiB,
            storage=50 * GiB,
            shared_spend_per_month=Decimal(20),
            max_tasks=1000,
            max_queued_runs=5000,
        ),
        Tier(
            name="power",
            concurrent_runs=25,
            max_timeout=timedelta(hours=24),
            max_memory=8 * GiB,
            cpus=4,
            disk=50 * GiB,
            shared_spend_per_month=Decimal(200),
        ),
    )
}


def check_task(tier: Tier, spec: TaskSpec) -> None:
    """Refuse a task that asks for more than the tier allows."""
    if tier.max_timeout is not None and spec.timeout > tier.max_timeout:
        asked, maximum = format_duration(spec.timeout), format_duration(tier.max_timeout)
        raise _over(tier, "timeout", asked, maximum)
    if tier.max_memory is not None and spec.memory > tier.max_memory:
        raise _over(tier, "memory", format_size(spec.memory), format_size(tier.max_memory))


def check_task_count(tier: Tier, existing: int, adding: int) -> None:
    """A tenant that is over the limit can still change the tasks that it has."""
    if tier.max_tasks is not None and adding and existing + adding > tier.max_tasks:
        raise OverLimit(
            f"That would make {pluralize(existing + adding, 'task')}, over the {tier.name} tier's "
            f"max_tasks of {tier.max_tasks}, so none was applied; remove tasks with "
            "`midwatch tasks rm`, or ask the operator for a higher tier."
        )


def parse_tiers(text: str, source: str) -> dict[str, Tier]:
    """Read a tiers file: a TOML table per tier."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        remedy = 'correct it, with durations and sizes in quotes, as in max_timeout = "10m"'
        raise Invalid(f"{source} is not valid TOML ({error}); {remedy}.") from None
    if not document:
        raise Invalid(f"{source} defines no tier; add a table such as [free].")
    return {name: _tier(name, table, source) for name, table in document.items()}


def _tier(name: str, table: Any, source: str) -> Tier:
    if not isinstance(table, dict):
        raise Invalid(f"{source}: {name!r} is outside any tier; put it below a line like [free].")
    try:
        check_name("tier", name)
    except Invalid as error:
        raise Invalid(f"{source}: {error}") from None
    for key in table:
        if key not in LIMITS:
            guess = nearest(key, LIMITS)
            remedy = f"did you mean {guess}?" if guess else f"use one of {', '.join(LIMITS)}."
            raise Invalid(f"{source}, [{name}]: {key!r} is not a limit; {remedy}")
    # As text, `max_memory = 512` cannot quietly mean 512 bytes, nor `true` mean 1.
    limits = {key: str(value) for key, value in table.items()}
    try:
        return Tier.model_validate({"name": name, **limits})
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "value_error":
            cause = f"{cause.replace('Input', 'it', 1)}; correct it, or leave it out for no limit."
        raise Invalid(f"{source}, [{name}], {fault['loc'][0]}: {cause}") from None


def _over(tier: Tier, key: str, asked: str, maximum: str) -> OverLimit:
    return OverLimit(
        f"A {key} of {asked} is over the {tier.name} tier's max_{key} of {maximum}; "
        f"set {key} to {maximum} or less, or ask the operator for a higher tier."
    )
