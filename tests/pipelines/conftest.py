import pytest

from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import OPEN, Status
from midwatch.model.task import TaskSpec
from midwatch.records import notifications, runs
from midwatch.service.runs import admission, requests, workflow_outbox
from midwatch.service.runs.ownership import Workflow
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from midwatch.service.tenants.api_keys import INSTALLATION
from tests.support.clock import Clock
from tests.support.simulator import FAILED, SUCCEEDED, Simulator

NIGHTLY = {"schedule": "0 3 * * *", "timezone": "UTC"}


class Flow:
    """One tenant's pipelines in the simulator. The test does what the workflows would."""

    def __init__(self, sim, tenant):
        self.sim, self.ctx, self.tenant = sim, sim.ctx, tenant
        self.owner = (sim.ctx, INSTALLATION, tenant.name)
        with self.ctx.db.write(tenant.id) as tx:
            notifications.put_channel(tx, tenant.id, "phone", "ntfy", b"")

    def apply(self, **tasks):
        drafts = {n: revisions.TaskDraft(TaskSpec(command="true", **k)) for n, k in tasks.items()}
        for view in revisions.apply(*self.owner, drafts):
            revisions.approve(*self.owner, view["name"], view["digest"])

    def fan_in(self, **keys):
        """Three sources, `merge` after them all, and `report` after that."""
        self.apply(
            a=keys, b=keys, c=keys, merge={"after": ["a", "b", "c"]}, report={"after": "merge"}
        )

    def start(self, task, params=None, **options):
        record = requests.start(*self.owner, task, params or {}, **options)
        self.admit()
        return record["id"]

    def fire(self, task, due, started=None):
        times = {"alarm_time": due.isoformat(), "queued_at": (started or due).isoformat()}
        workflow = Workflow(f"{task}-{due}", runs.new_id())
        return admission.admit(self.ctx, workflow, Request(self.tenant.name, task, **times)).run_id

    def admit(self):
        """The workflow of each new run arrives."""
        while new := [r for r in self.runs(workflow_run_id=None) if r.status is Status.QUEUED]:
            for run in new:
                request = Request(self.tenant.name, run.task)
                admission.admit(self.ctx, Workflow(run.workflow_id, run.id), request)

    def finish(self, task, outcome=SUCCEEDED):
        run = self.runs(task=task, status=Status.RUNNING)[0]
        self.sim.finish(run.id, outcome=outcome)
        self.admit()
        return run.id

    def drain(self, fails=lambda run: False):
        self.admit()
        while going := self.runs(status=Status.RUNNING):
            self.finish(going[0].task, FAILED if fails(going[0]) else SUCCEEDED)
        assert not [run for run in self.runs() if run.status in OPEN]

    def runs(self, **equal):
        with self.ctx.db.read() as tx:
            return runs.matching(tx, tenant_id=self.tenant.id, **equal)

    def states(self, task):
        return [run.reason or run.status for run in self.runs(task=task)]

    def notified(self):
        with self.ctx.db.read() as tx:
            rows = tx.execute(notifications.outbox.select().order_by("id"))
            return [(row.kind, row.body) for row in rows]


@pytest.fixture
def flow(ctx, tenant, monkeypatch):
    # What would be sent to Temporal stays in the outboxes.
    monkeypatch.setattr(workflow_outbox, "start", lambda *_: None)
    monkeypatch.setattr(workflow_outbox, "send", lambda *_: None)
    monkeypatch.setattr(schedule_state, "send_unsent", lambda *_: None)
    ctx.now = Clock()
    return Flow(Simulator(ctx), tenant)
