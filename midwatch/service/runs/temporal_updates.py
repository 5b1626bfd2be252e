"""Cancellations and updates from Temporal, whose users have an operator's rights over runs."""

from midwatch.model.access import Caller, Role
from midwatch.model.errors import Conflict
from midwatch.model.runs.activity_io import ControlCommand
from midwatch.model.runs.workflow_input import parse_decision, parse_restriction
from midwatch.records import gates as gate_rows
from midwatch.records import tenants
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import control, gates
from midwatch.service.runs.ownership import Workflow, owned_run

_CALLER = Caller(audit_log.TEMPORAL, Role.OPERATOR)


def handle_update(ctx: Context, workflow: Workflow, command: ControlCommand) -> object:
    run = owned_run(ctx, command.run_id, workflow)
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, run.tenant_id).name
        waiting = [gate.id for gate in gate_rows.matching(tx, run_id=run.id, decision=None)]
    if command.verb == "restrict":
        return control.restrict(ctx, _CALLER, tenant, run.id, parse_restriction(command.argument))
    if command.verb == "decide":
        gate, allow = parse_decision(command.argument)
        if gate is None and len(waiting) == 1:
            gate = waiting[0]
        if gate not in waiting:
            raise Conflict(
                f"Name a gate at which this run waits: {', '.join(waiting) or 'it has none'}."
            )
        return gates.decide(ctx, _CALLER, tenant, gate, allow=allow)
    verbs = {"cancel": control.cancel, "pause": control.pause, "resume": control.resume}
    return {"status": verbs[command.verb](ctx, _CALLER, tenant, run.id)["status"]}
