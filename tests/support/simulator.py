"""Takes runs through the real admission, scheduler and settlement, with no workflow or sandbox."""

import itertools
import secrets
from datetime import timedelta
from uuid import uuid4

from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.runs.run import ACTIVE, Outcome, Reason, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import TiB
from midwatch.records import attempts, hosts, runs
from midwatch.service.billing import usage
from midwatch.service.runs import admission, control, lifecycle, settlement
from midwatch.service.runs.ownership import Workflow
from midwatch.service.tasks import revisions
from midwatch.service.tenants.api_keys import INSTALLATION

SUCCEEDED = Outcome(Status.SUCCEEDED, exit_code=0)
FAILED = Outcome(Status.FAILED, Reason.EXIT_CODE, "It exited with 1.", 1)
LOST = Outcome(Status.FAILED, Reason.SANDBOX_LOST, "The sandbox died.")
BROKEN = Outcome(Status.FAILED, Reason.PLATFORM, "The step provision failed.")


class Simulator:
    def __init__(self, ctx, slots=100):
        self.ctx, self.slots, self.starts = ctx, slots, None
        self.memory = TiB
        self._arrivals = itertools.count()
        self.pass_time(0)

    def pass_time(self, seconds):
        self.ctx.now.time += timedelta(seconds=seconds)
        with self.ctx.db.write("hosts") as tx:
            now = self.ctx.now()
            hosts.put_heartbeat(
                tx,
                HostCapacity("host", self.memory, self.slots, ["default"], False, now, self.starts),
            )

    def task(self, tenant, name="report", **keys):
        draft = revisions.TaskDraft(TaskSpec(command="true", **keys))
        (view,) = revisions.apply(self.ctx, INSTALLATION, tenant.name, {name: draft})
        revisions.approve(self.ctx, INSTALLATION, tenant.name, name, view["digest"])

    def ask(self, tenant, task="report", ctx=None):
        """Admit a new run, and give its id."""
        workflow = Workflow(secrets.token_hex(8), str(uuid4()))
        # The clock stands still, and no two runs may seem to have come at the same instant.
        arrived = self.ctx.now() + timedelta(microseconds=next(self._arrivals))
        request = Request(tenant.name, task, queued_at=arrived.isoformat())
        return admission.admit(ctx or self.ctx, workflow, request).run_id

    def arrive(self, tenant, task, trigger, **fields):
        """Like `ask`, for a run that Midwatch itself has queued."""
        self.pass_time(1)
        workflow = Workflow(secrets.token_hex(8), str(uuid4()))
        with self.ctx.db.write(tenant.id) as tx:
            new = lifecycle.NewRun(tenant.id, task, trigger, "test", **fields)
            lifecycle.create(self.ctx, tx, new, workflow)
        return admission.admit(self.ctx, workflow, Request(tenant.name, task)).run_id

    def ask_again(self, tenant, run_id, *, knows_its_id=True):
        run = self[run_id]
        request = Request(tenant.name, run.task, run_id=run_id if knows_its_id else None)
        admission.admit(self.ctx, Workflow(run.workflow_id, run.workflow_run_id), request)

    def work(self, run_id, seconds):
        """The job starts, if it has not yet, and runs for this long."""
        run, now = self[run_id], self.ctx.now()
        assert run.status is Status.RUNNING
        self.pass_time(seconds)
        with self.ctx.db.write(run.tenant_id) as tx:
            began = attempts.get(tx, run.current).started_at or now
            attempts.update(tx, run.current, started_at=began, seen_at=self.ctx.now())
            runs.update(tx, run_id, started_at=run.started_at or now, wake_at=None)

    def settle(self, run_id, outcome=SUCCEEDED):
        settlement.settle(self.ctx, self[run_id].current, outcome)

    def finish(self, run_id, seconds=1, outcome=SUCCEEDED):
        self.work(run_id, seconds)
        self.settle(run_id, outcome)

    def control(self, verb, tenant, run_id):
        getattr(control, verb)(self.ctx, INSTALLATION, tenant.name, run_id)

    def running(self):
        with self.ctx.db.read() as tx:
            return [run.id for run in runs.where(tx, runs.runs.c.status.in_(ACTIVE))]

    def billed(self, tenant, month=None):
        (row,) = usage.rows(self.ctx, INSTALLATION, tenant.name, month)
        return row["runs"], row["sandbox_seconds"]

    def __getitem__(self, run_id):
        with self.ctx.db.read() as tx:
            return runs.get(tx, run_id)
