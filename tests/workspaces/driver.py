"""Drives one tenant's workspace through the service layer, as the API and a worker do."""

import secrets
from dataclasses import dataclass
from types import SimpleNamespace

from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.transfer import Decoder, Item
from midwatch.model.runs.run import Attempt, Outcome, Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import attempts, runs, tasks
from midwatch.service.runs import settlement
from midwatch.service.sync import transfer
from midwatch.service.tenants.api_keys import INSTALLATION
from midwatch.service.workspaces import edits, reads
from tests.workspaces.guests import FakeGuest, file_entry


class WorkspaceDriver:
    def __init__(self, ctx, tenant, workspace="default"):
        self.ctx, self.tenant, self.workspace = ctx, tenant, workspace
        self.at = (ctx, INSTALLATION, tenant.name, workspace)

    def entries(self, **which):
        items = Decoder(reads.manifest(*self.at, **which))
        return {item.after.path: item.after for item, _ in items if item.after}

    def files(self, **which):
        which = which or {"version": reads.workspace(*self.at)["version"] or 0}
        found = [paths.to_text(p) for p, e in self.entries(**which).items() if e.kind is Kind.FILE]
        body = reads.download(*self.at, found, **which)
        return {paths.to_text(item.after.path): b"".join(data) for item, data in Decoder(body)}

    def push(self, contents, seen=None):
        """Write these files, or delete those that are None, having seen the head or `seen`."""
        seen = self.entries() if seen is None else seen
        items = []
        for text, content in contents.items():
            path = paths.from_text(text)
            after = None if content is None else file_entry(path, content)
            items.append((Item(after, seen.get(path)), [content or b""]))
        return edits.push(*self.at, items)

    def start(self, guest=None, base_version=None, **spec):
        spec = TaskSpec(command="true", workspace=self.workspace, **spec)
        revision = tasks.Revision(secrets.token_hex(8), spec, None)
        with self.ctx.db.write(self.tenant.id) as tx:
            tasks.put(tx, self.tenant.id, {"task": revision}, self.ctx.now(), one_off=False)
            run = runs.insert(
                tx,
                id=(run_id := runs.new_id()),
                pipeline=run_id,
                tenant_id=self.tenant.id,
                task="task",
                workspace=self.workspace,
                trigger=Trigger.API,
                actor="test",
                digest=revision.digest,
                tier=self.tenant.tier,
                base_version=base_version,
                status=Status.RUNNING,
                attempt=1,
                queued_at=self.ctx.now(),
            )
            attempts.insert(tx, run.current, "host", self.ctx.now())
        job = Job(self.ctx, run, guest or FakeGuest())
        transfer.sync_in(self.ctx, job.attempt, job.guest)
        return job


@dataclass
class Job:
    ctx: object
    run: runs.Run
    guest: FakeGuest

    @property
    def attempt(self):
        return Attempt(self.run.tenant_id, self.run.id, self.run.attempt)

    def sync_out(self):
        return transfer.sync_out(self.ctx, self.attempt, self.guest)

    def settle(self, keep=True):
        """The real settlement. Returns the version that it made, its files and its warnings."""
        outcome = Outcome(Status.SUCCEEDED if keep else Status.FAILED)
        record = settlement.settle(self.ctx, self.attempt, outcome).record
        return SimpleNamespace(**record)

    def is_settled(self):
        with self.ctx.db.read() as tx:
            return runs.find(tx, id=self.run.id).finished_at is not None

    def end(self, keep=True):
        self.sync_out()
        return self.settle(keep)
