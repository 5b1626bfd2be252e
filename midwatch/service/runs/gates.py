"""Gates: a run stops before a dangerous step, and its task's policy or a person decides."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, NotFound
from midwatch.model.page import Page, page_of
from midwatch.model.runs.gates import policy_for
from midwatch.model.runs.run import WANTS, Attempt, GateView
from midwatch.model.text.escape import visible
from midwatch.model.units import format_time, pluralize
from midwatch.records import gates, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.gates import Gate
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle

TIMEOUT = "gate_timeout"  # In place of an actor, for a gate that nobody decided.

POLICY = "policy"  # In place of an actor, for a gate that the task's `gates` decided.
_AFTER_THE_JOB = ("bulk_delete", "commit")  # At these the workflow waits, and not the job.
_MAX_DETAIL = 4000
_MAX_PER_ATTEMPT = 200  # Further gates are not stored or asked, so a job cannot flood anyone.
_POLL_SECONDS = 0.25


def ask(
    ctx: Context, attempt: Attempt, kind: str, detail: str, key: str, patterns: Sequence[str] = ()
) -> Gate:
    """The gate for this question, opened now unless it was asked before under the same key."""
    with ctx.db.write(attempt.tenant_id) as tx:
        run, now = runs.fence(tx, attempt), ctx.now()
        earlier = gates.matching(tx, run_id=run.id, attempt=attempt.number)
        if same := next((gate for gate in earlier if gate.key == key), None):
            return same
        spec = tasks.spec_of(tx, run)
        policy = policy_for(spec.gates, kind, patterns)
        if len(earlier) >= _MAX_PER_ATTEMPT and kind not in _AFTER_THE_JOB:
            decision = "allow" if policy == "allow" else "deny"
            return replace(earlier[-1], kind=kind, decision=decision, decided_by=POLICY)
        gate = gates.insert(
            tx,
            tenant_id=run.tenant_id,
            run_id=run.id,
            attempt=attempt.number,
            key=key,
            kind=kind,
            detail=_shown(detail),
            asked_at=now,
            expires_at=now + spec.gate_timeout,
        )
        if policy != "ask":
            return _decide(ctx, tx, gate, POLICY, allow=policy == "allow")
        if kind == "commit":
            run = lifecycle.release_slot(ctx, tx, run)
        lifecycle.update_hold(ctx, tx, run)
        audit_log.record(
            ctx, tx, run.tenant_id, audit_log.SYSTEM, "gate.asked", _about(gate), run.id
        )
        _notify(ctx, tx, run, gate, reminder=False)
        return gate


def pass_gate(ctx: Context, attempt: Attempt, kind: str, detail: str) -> bool:
    """Wait, in the gateway, until a request is allowed or denied."""
    if kind == "install":
        # One install is many requests, and its command may have been allowed already.
        with ctx.db.read() as tx:
            if gates.matching(
                tx, run_id=attempt.run_id, attempt=attempt.number, kind=kind, decision="allow"
            ):
                return True
    key = kind if kind == "install" else hashlib.sha256(detail.encode(errors="replace")).hexdigest()
    if kind == "unlisted":  # One answer covers the method and the host, which precede the path.
        key = "/".join(detail.split("/")[:3])
    gate = ask(ctx, attempt, kind, detail, key)
    while gate.decision is None:
        time.sleep(_POLL_SECONDS)
        with ctx.db.read() as tx:
            runs.fence(tx, attempt)
            (gate,) = gates.matching(tx, id=gate.id)
    if kind in ("install", "unlisted") or gate.decision != "allow":
        return gate.decision == "allow"
    # A person allowed one request. Identical ones that waited at this gate each ask again.
    with ctx.db.write(attempt.tenant_id) as tx:
        if gates.matching(tx, id=gate.id, key=key):
            gates.update(tx, gate.id, key=None)
            return True
    return pass_gate(ctx, attempt, kind, detail)


def waiting(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None, limit: int
) -> Page[GateView]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        views = [_view(tx, gate) for gate in gates.matching(tx, tenant_id=tenant.id, decision=None)]
    return page_of([view for view in views if _cursor(view) > (after or "")], limit, _cursor)


def get(ctx: Context, caller: Caller, tenant_name: str, gate_id: str) -> GateView:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        return _view(tx, _named(tx, tenant.id, gate_id))


def decide(
    ctx: Context, caller: Caller, tenant_name: str, gate_id: str, *, allow: bool
) -> GateView:
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    with ctx.db.write(tenant.id) as tx:
        gate = _named(tx, tenant.id, gate_id)
        if gate.decision is None:
            gate = _decide(ctx, tx, gate, caller.actor, allow=allow)
        elif gate.decision != ("allow" if allow else "deny"):
            why = (
                f"{gate.decided_by} said {gate.decision}"
                if gate.decided_by
                else "its attempt ended"
            )
            raise Conflict(
                f"Gate {gate.id} is closed, as {why}; `midwatch gates` lists the open ones."
            )
        return _view(tx, gate)


def remind_and_expire(ctx: Context) -> None:
    """Periodic: remind every channel halfway through a gate's timeout, and deny at its end."""
    with ctx.db.read() as tx:
        unanswered = gates.matching(tx, decision=None)
    now = ctx.now()
    for seen in unanswered:
        halfway = seen.asked_at + (seen.expires_at - seen.asked_at) / 2
        if now < (seen.expires_at if seen.reminded else halfway):
            continue
        with isolated(run_id=seen.run_id), ctx.db.write(seen.tenant_id) as tx:
            for gate in gates.matching(tx, id=seen.id, decision=None):
                if now >= gate.expires_at:
                    _decide(ctx, tx, gate, TIMEOUT, allow=False)
                elif not gate.reminded:
                    gates.update(tx, gate.id, reminded=True)
                    _notify(ctx, tx, runs.get(tx, gate.run_id), gate, reminder=True)


def _decide(ctx: Context, tx: Transaction, gate: Gate, actor: str, *, allow: bool) -> Gate:
    gate = gates.update(tx, gate.id, decision="allow" if allow else "deny", decided_by=actor)
    run = runs.get(tx, gate.run_id)
    lifecycle.update_hold(ctx, tx, run)
    if gate.kind in _AFTER_THE_JOB and actor != POLICY:
        lifecycle.wake(ctx, tx, run)
    kind = "gate.allowed" if allow else "gate.denied"
    audit_log.record(ctx, tx, gate.tenant_id, actor, kind, _about(gate), run.id)
    return gate


def _notify(ctx: Context, tx: Transaction, run: Run, gate: Gate, *, reminder: bool) -> None:
    outbox.enqueue(
        ctx,
        tx,
        run.tenant_id,
        kind="gate",
        title=f"{run.task} {'still ' if reminder else ''}waits for your decision",
        body=(
            f"It wants to {WANTS[gate.kind]}: {gate.detail[:500]}\n"
            f"Run `midwatch gates allow {gate.id}` or `midwatch gates deny {gate.id}`. "
            f"With no answer by {gate.expires_at:%Y-%m-%d %H:%M} UTC it is denied."
        ),
        run=run,
        all_channels=reminder,
    )


def _shown(detail: str) -> str:
    cut = len(detail) - _MAX_DETAIL
    more = f" [and {pluralize(cut, 'more character')}]" if cut > 0 else ""
    return visible(detail[:_MAX_DETAIL]) + more


def _about(gate: Gate) -> dict[str, str]:
    return {"gate": gate.id, "kind": gate.kind, "detail": gate.detail}


def _named(tx: Transaction, tenant_id: str, gate_id: str) -> Gate:
    found = gates.matching(tx, tenant_id=tenant_id, id=gate_id) if gate_id.isalnum() else []
    if not found:
        raise NotFound(f"There is no gate {gate_id[:40]!r}; `midwatch gates` lists them.")
    return found[0]


def _cursor(view: GateView) -> str:
    return f"{view['asked_at']}_{view['id']}"


def _view(tx: Transaction, gate: Gate) -> GateView:
    return {
        "id": gate.id,
        "run": gate.run_id,
        "task": runs.get(tx, gate.run_id).task,
        "kind": gate.kind,
        "detail": gate.detail,
        "asked_at": format_time(gate.asked_at),
        "expires_at": format_time(gate.expires_at),
        "decision": gate.decision,
        "decided_by": gate.decided_by,
    }
