from datetime import timedelta
from functools import partial

import pytest

from midwatch.model.runs.activity_io import Request
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_time
from midwatch.records import runs
from midwatch.service.runs import admission
from midwatch.service.runs.ownership import Workflow
from midwatch.service.schedules import temporal_schedules
from midwatch.service.tasks import revisions


class ScheduledTask:
    """One task on the real Temporal, with no worker, and a clock that the test sets."""

    def __init__(self, ctx, operator, tenant, name):
        self.ctx, self.tenant, self.name = ctx, tenant, name
        self.caller = (ctx, operator, tenant.name)
        self.schedule_id = temporal_schedules.schedule_id(tenant.name, name)
        # In the past, so that the real schedule has fired at none of the times that a test passes.
        self.start = (ctx.now() - timedelta(days=3)).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        self.set_clock(seconds=10)

    def at(self, **since_start):
        return self.start + timedelta(**since_start)

    def set_clock(self, **since_start):
        self.ctx.now = lambda: self.at(**since_start)

    def apply(self, schedule, approve=True, **keys):
        spec = TaskSpec(command="true", schedule=schedule, timezone="UTC", **keys)
        [view] = revisions.apply(*self.caller, {self.name: revisions.TaskDraft(spec)})
        return revisions.approve(*self.caller, self.name, view["digest"]) if approve else view

    def fire(self, **since_start):
        """Admit a workflow as if the schedule had started it for that time."""
        time = format_time(self.at(**since_start))
        request = Request(self.tenant.name, self.name, alarm_time=time)
        return admission.admit(self.ctx, Workflow(f"{self.name}-{time}", time), request).run_id

    def records(self):
        """The minute for which each run was due, and its reason or else its status."""
        with self.ctx.db.read() as tx:
            found = runs.where(tx, runs.runs.c.task == self.name)
        minute = timedelta(minutes=1)
        pairs = [
            (r.due_at and (r.due_at - self.start) // minute, r.reason or r.status) for r in found
        ]
        return sorted(pairs, key=lambda pair: pair[0] or 0)

    def in_temporal(self):
        found = self.ctx.temporal.call(partial(temporal_schedules.describe, name=self.schedule_id))
        return found and found.schedule

    def in_ui(self, action):
        """What a button in Temporal's UI does."""
        self.ctx.temporal.call(lambda c: getattr(c.get_schedule_handle(self.schedule_id), action)())


@pytest.fixture
def nightly(request, temporal, ctx, operator, tenant):
    nightly = ScheduledTask(ctx, operator, tenant, request.node.name[5:60].partition("[")[0])
    yield nightly
    ctx.temporal.call(partial(temporal_schedules.delete, name=nightly.schedule_id))
