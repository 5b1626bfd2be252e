"""What the real Temporal server will fire over a year, against cronsim."""

import asyncio
import random
from datetime import UTC, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

from midwatch.model.schedules.cron import Schedule
from midwatch.model.schedules.dst import clock_changes
from midwatch.model.schedules.temporal_spec import is_extra_firing
from midwatch.service.schedules import temporal_schedules

# Changes at midnight, by half an hour and by two hours, backwards in winter and around Ramadan.
ZONES = """
    UTC Europe/London Europe/Dublin Europe/Berlin Europe/Paris Europe/Helsinki Europe/Chisinau
    Atlantic/Azores America/New_York America/Chicago America/Los_Angeles America/St_Johns
    America/Havana America/Santiago America/Nuuk America/Sao_Paulo Africa/Cairo Africa/Casablanca
    Asia/Beirut Asia/Jerusalem Asia/Kolkata Asia/Kathmandu Australia/Sydney Australia/Adelaide
    Australia/Lord_Howe Pacific/Auckland Pacific/Chatham Pacific/Kiritimati Antarctica/Troll
""".split()  # noqa: SIM905
# Where the clock changes at midnight or off the hour, cronsim's answer for that day can depend on
# where it began.
OFF_STEP = {"Australia/Lord_Howe", "Pacific/Chatham", "America/Havana", "America/Santiago"}
OFF_STEP |= {"Atlantic/Azores", "Africa/Cairo", "Asia/Beirut"}
YEAR = timedelta(days=366)


def expressions(zone, now):
    """Seeded, and aimed at the hours and days in which the zone's clock changes."""
    rng = random.Random(zone)
    changes = [
        time.astimezone(ZoneInfo(zone)) for time in clock_changes(ZoneInfo(zone), now, now + YEAR)
    ]
    night = sorted({(change.hour - back) % 24 for change in changes for back in (0, 1)}) or [2]
    months = ",".join(str(change.month) for change in changes) or "6"
    weekdays = (
        ",".join(str(day % 7) for c in changes for day in (c.isoweekday() - 1, c.isoweekday()))
        or "0"
    )
    yield f"{rng.choice(['0,30', '15,45', '0,20,59'])} {','.join(map(str, night))} * * *"
    yield f"{rng.choice(['0', '30', '*/20'])} * * {months} {weekdays}"
    minute = rng.choice(["0", "*/30", "7,37", str(rng.randrange(60))])
    hour = rng.choice(["*/6", "0-4", "23", str(rng.choice(night))])
    day = rng.choice(["*", "10", "1,15,31", "*/2", "L", "LW", "25-31"])
    weekday = rng.choice(["*", "3", "5-7", "0,7", "mon-fri", "0L", "7#1", "*/3"])
    yield f"{minute} {hour} {day} {rng.choice(['*', '*', '*/3', 'mar-nov'])} {weekday}"


def cron_times(schedule, start, end, proposed):
    local = CronSim(schedule.expression, start.astimezone(schedule.zone))
    utc = (time.astimezone(UTC) for time in local)
    times = {time for time in takewhile(lambda time: time <= end, utc) if time > start}
    minute, hour, *_ = schedule.expression.split()
    if schedule.timezone in OFF_STEP and "*" in (minute[0], hour[0]):
        # Such a job runs whenever the wall clock matches, so ask cronsim about that alone.
        for time in times ^ proposed:
            wall = time.astimezone(schedule.zone).replace(tzinfo=None)
            matches = next(CronSim(schedule.expression, wall - timedelta(seconds=1))) == wall
            (times.add if matches else times.discard)(time)
    return times


async def firings(client, schedule, start, end):
    task = f"year-{random.getrandbits(64):x}"
    name = temporal_schedules.schedule_id("proof", task)
    await temporal_schedules.put(client, "proof", task, schedule, start, paused=True, override=True)
    times = []
    try:
        while True:  # The server gives a thousand at a time.
            request = ListScheduleMatchingTimesRequest(
                namespace=client.namespace,
                schedule_id=name,
                start_time=times[-1] if times else start,
                end_time=end,
            )
            reply = await client.workflow_service.list_schedule_matching_times(request, retry=True)
            if not reply.start_time:
                return times
            times += [time.ToDatetime(UTC) for time in reply.start_time]
    finally:
        await temporal_schedules.delete(client, name)


def test_the_times_that_fire_and_are_admitted_over_a_year_are_cronsims(temporal, ctx):
    now = ctx.now().replace(microsecond=0)
    cases = [Schedule.read(text, zone) for zone in ZONES for text in expressions(zone, now)]
    cases += [Schedule.read("0 * * * *", zone) for zone in ("Europe/Berlin", "Australia/Lord_Howe")]

    async def ask(client):
        few = asyncio.Semaphore(4)

        async def one(schedule):
            async with few:
                return await firings(client, schedule, now, now + YEAR)

        return await asyncio.gather(*map(one, cases))

    wrong = {}
    for schedule, fired in zip(cases, ctx.temporal.call(ask, timeout=240), strict=True):
        admitted = {time for time in fired if schedule.is_due(time)}
        expected = cron_times(schedule, now, now + YEAR, admitted)
        taken_for_triggers = [t for t in set(fired) - admitted if not is_extra_firing(schedule, t)]
        assert expected, schedule
        if admitted != expected or taken_for_triggers or len(fired) != len(set(fired)):
            wrong[schedule] = [
                [time.isoformat() for time in sorted(times)]
                for times in (expected - admitted, admitted - expected, taken_for_triggers)
            ]
    assert not wrong, "\n".join(map(str, wrong.items()))
