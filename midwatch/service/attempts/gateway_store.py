"""The gateway's database reads and writes for one attempt."""

from collections import Counter
from decimal import Decimal
from functools import partial
from typing import Literal

from midwatch.gateway.live_policy import GateKind, RunState
from midwatch.model.errors import Fenced
from midwatch.model.files.tree import EMPTY
from midwatch.model.files.version import Version
from midwatch.model.network.egress_log import (
    MAX_KINDS,
    OTHERS,
    Batch,
    entry_limit,
    is_unusual_upload,
)
from midwatch.model.runs.expectations import with_statuses
from midwatch.model.runs.run import Attempt, Reason, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import rounded_size
from midwatch.records import attempts, egress, runs, snapshots, versions
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import control, gates, lifecycle
from midwatch.service.workspaces import protected
from midwatch.service.workspaces.store import Store


class SqlGatewayStore:
    def __init__(self, ctx: Context, attempt: Attempt, spec: TaskSpec) -> None:
        self._ctx, self._attempt, self._spec = ctx, attempt, spec
        self._secrets: dict[bytes, str] = {}
        self._searched = EMPTY

    def run_state(self) -> RunState:
        with self._ctx.db.read() as tx:
            try:
                run = runs.fence(tx, self._attempt)
            except Fenced:
                return RunState()
            if run.stop and run.stop.reason is Reason.REVOKED:
                return RunState()  # Revoked code loses the network at once.
            budget, head = run.restrictions.get("budget"), self._live_head(tx)
            return RunState(
                current=not attempts.get(tx, self._attempt).revoked,
                paused=run.status is not Status.RUNNING,
                denied=tuple(run.restrictions.get("deny", ())),
                revoked=frozenset(run.restrictions.get("revoke", ())),
                budget=None if budget is None else Decimal(budget),
                narrowed=frozenset(egress.get(tx, run.id).narrowed if self._spec.narrow else ()),
                version=head.number if head else 0,
            )

    def workspace_secrets(self) -> dict[bytes, str]:
        """The secrets in the files that the job was given, or that live sync may bring it."""
        attempt, store = self._attempt, Store(self._ctx, self._attempt.tenant_id)
        with self._ctx.db.read() as tx:
            snapshot = snapshots.find(tx, run_id=attempt.run_id, attempt=attempt.number)
            head = self._live_head(tx)
        given = snapshot.given if snapshot else EMPTY
        for root in (given, head.root if head else given):
            self._secrets |= protected.secrets_in(store, root, since=self._searched)
            self._searched = root
        return self._secrets

    def narrow(self, entries: frozenset[int]) -> None:
        with self._ctx.db.write(self._attempt.tenant_id) as tx:
            run = runs.fence(tx, self._attempt)
            before = set(egress.get(tx, run.id).narrowed)
            egress.put(tx, run.id, narrowed=sorted(before | entries))
            for entry in (self._spec.narrow[index] for index in sorted(entries - before)):
                detail = {"after": entry.secret or entry.host, "allow": list(entry.allow)}
                self._audit(tx, audit_log.SYSTEM, [("run.narrowed", detail)])

    def trigger_alarm(self, action: Literal["revoke", "pause"], why: str) -> None:
        if action == "pause":
            control.pause_for_alarm(self._ctx, self._attempt, f"The run was paused, as {why}.")
            return
        with self._ctx.db.write(self._attempt.tenant_id) as tx:
            run = runs.fence(tx, self._attempt)
            before = set(run.restrictions.get("revoke", ()))
            if not (new := sorted(set(self._spec.secrets) - before)):
                return
            lifecycle.restrict(tx, run, {"revoke": [*before, *new]})
            self._audit(tx, audit_log.SYSTEM, [("run.restricted", {"revoke": new, "why": why})])
            body = f"The run can no longer use {', '.join(new)}, as {why}."
            self._notify(tx, run, "alarm", f"{run.task} lost its secrets", body)

    def pass_gate(self, kind: GateKind, detail: str) -> bool:
        return gates.pass_gate(self._ctx, self._attempt, kind, detail)

    def record(self, batch: Batch, *, last: bool = False) -> None:
        """Store a batch, whole or not at all. The last one also revokes the attempt's token."""
        with self._ctx.db.write(self._attempt.tenant_id) as tx:
            if runs.find(tx, id=self._attempt.run_id) is None:
                return  # The run was deleted with its tenant.
            # Requests that were sent belong in the audit log, even if the attempt was replaced.
            self._write_audit(tx, batch, last)
            if last:
                attempts.update(tx, self._attempt, revoked=True)
            try:
                run = runs.fence(tx, self._attempt)
            except Fenced:
                return
            if batch:
                self._count(tx, run, batch)

    def _live_head(self, tx: Transaction) -> Version | None:
        """The head, if live sync brings it into the sandbox."""
        live = self._spec.sync == "live"
        return versions.head(tx, self._attempt.tenant_id, self._spec.workspace) if live else None

    def _write_audit(self, tx: Transaction, batch: Batch, last: bool) -> None:
        row = egress.get(tx, self._attempt.run_id)
        summary = Counter(row.summary)
        for key, count in batch.summary.items():
            has_room = key in summary or len(summary) < MAX_KINDS
            summary[key if has_room else f"{key.partition(':')[0]}: {OTHERS}"] += count
        entries: list[tuple[str, audit_log.Detail]] = [
            ("mcp.call" if "server" in entry else "request", entry) for entry in batch.entries
        ]
        if last and summary:
            entries.append(("request.summary", {"counts": dict(summary)}))
        if entries or batch.summary:
            self._audit(tx, audit_log.JOB, entries)
            counts = Counter(row.entries) + Counter(
                entry_limit(e["decision"], is_tool_call="server" in e) for e in batch.entries
            )
            egress.put(tx, row.run_id, entries=counts, summary={} if last else summary)

    def _count(self, tx: Transaction, run: Run, batch: Batch) -> None:
        runs.add(
            tx,
            run.id,
            egress_allowed=batch.allowed,
            egress_denied=batch.denied,
            egress_bytes=batch.sent + batch.received,
        )
        if batch.expected:
            statuses = with_statuses(attempts.get(tx, run.current).statuses or {}, batch.expected)
            attempts.update(tx, run.current, statuses=statuses)
        if batch.denials:
            egress.add_denials(tx, run.id, batch.denials)
        row = egress.get(tx, run.id)
        sent = row.sent + batch.sent
        notify = not row.upload_told and is_unusual_upload(
            sent, partial(egress.sent_before, tx, run)
        )
        egress.put(tx, run.id, sent=sent, upload_told=row.upload_told or notify)
        if notify:
            body = (
                f"The run has sent {rounded_size(sent)} so far, far more than the task did before. "
                f"`midwatch audit --run {run.id}` shows where to."
            )
            self._notify(tx, run, "upload", f"{run.task} is uploading an unusual amount", body)

    def _audit(
        self, tx: Transaction, actor: str, entries: list[tuple[str, audit_log.Detail]]
    ) -> None:
        attempt = self._attempt
        audit_log.record_many(self._ctx, tx, attempt.tenant_id, actor, entries, attempt.run_id)

    def _notify(self, tx: Transaction, run: Run, kind: str, title: str, body: str) -> None:
        coalesce_key = f"{kind}:{run.task}"
        outbox.enqueue(
            self._ctx,
            tx,
            run.tenant_id,
            kind=kind,
            title=title,
            body=body,
            run=run,
            coalesce_key=coalesce_key,
        )
