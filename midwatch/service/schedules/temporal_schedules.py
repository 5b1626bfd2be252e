"""Creating, updating, reading and deleting Temporal Schedules."""

from collections.abc import Iterable
from datetime import UTC, datetime

from temporalio import client as temporal
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.temporal_names import TASK_QUEUE, WORKFLOW
from midwatch.model.schedules.cron import ON_TIME_MARGIN, Schedule
from midwatch.model.schedules.temporal_spec import TemporalSpec, temporal_spec_for
from midwatch.service.temporal_client import search_attributes

PREFIX = "midwatch:"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def schedule_id(tenant: str, task: str) -> str:
    return f"{PREFIX}{tenant}:{task}"


async def put(
    client: temporal.Client,
    tenant: str,
    task: str,
    schedule: Schedule,
    now: datetime,
    *,
    paused: bool,
    override: bool,
) -> bool:
    """Create or update the schedule, and say whether it is paused.

    One that exists keeps its paused state, unless `override`.
    """
    # A new schedule has `override` set, so it is created without a `describe` first.
    existing = None if override else await describe(client, schedule_id(tenant, task))
    if existing:
        paused = existing.schedule.state.paused
    wanted = temporal.Schedule(
        action=_action(tenant, task),
        spec=spec_of(temporal_spec_for(schedule, now)),
        # Admission applies `overlap`, and a periodic job applies `catch_up`. Both record a
        # run, which Temporal's own policies would not.
        policy=temporal.SchedulePolicy(temporal.ScheduleOverlapPolicy.ALLOW_ALL, ON_TIME_MARGIN),
        state=temporal.ScheduleState(f"{schedule.in_words} ({schedule.timezone})", paused),
    )
    if existing is None:
        try:
            await client.create_schedule(schedule_id(tenant, task), wanted)
            return paused
        except temporal.ScheduleAlreadyRunningError:
            pass  # It was there already, or another process was quicker.
    handle = client.get_schedule_handle(schedule_id(tenant, task))
    await handle.update(lambda _: temporal.ScheduleUpdate(wanted))
    return paused


async def describe(client: temporal.Client, name: str) -> temporal.ScheduleDescription | None:
    try:
        return await client.get_schedule_handle(name).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


async def delete(client: temporal.Client, name: str) -> None:
    try:
        await client.get_schedule_handle(name).delete()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def listed(client: temporal.Client) -> dict[str, bool]:
    """Whether each schedule is paused, by id. Temporal's list is eventually consistent."""
    return {
        entry.id: bool(entry.schedule and entry.schedule.state.paused)
        async for entry in await client.list_schedules()
        if entry.id.startswith(PREFIX)
    }


def spec_of(spec: TemporalSpec) -> temporal.ScheduleSpec:
    return temporal.ScheduleSpec(
        time_zone_name=spec.timezone,
        calendars=[
            temporal.ScheduleCalendarSpec(
                minute=_ranges(calendar.minutes),
                hour=_ranges(calendar.hours),
                day_of_month=_ranges(calendar.days),
                month=_ranges(calendar.months),
                day_of_week=_ranges(calendar.weekdays),
            )
            for calendar in spec.calendars
        ],
        # A calendar cannot name a time that the local clock skips or repeats. An interval counts
        # from the epoch, so one that is as long as the time since then names that instant.
        intervals=[temporal.ScheduleIntervalSpec(time - _EPOCH) for time in spec.instants],
    )


def _action(tenant: str, task: str) -> temporal.ScheduleActionStartWorkflow:
    return temporal.ScheduleActionStartWorkflow(
        WORKFLOW,
        {"tenant": tenant, "task": task, "params": {}},
        id=f"{tenant}:{task}",  # Temporal appends the time.
        task_queue=TASK_QUEUE,
        typed_search_attributes=search_attributes(tenant, task),
    )


def _ranges(values: Iterable[int]) -> list[temporal.ScheduleRange]:
    ranges: list[temporal.ScheduleRange] = []
    for value in sorted(values):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(temporal.ScheduleRange(start, value))
    return ranges
