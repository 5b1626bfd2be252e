"""The event that started a run. It is stored encrypted, and the job gets it as a file."""

from midwatch.model.errors import Conflict
from midwatch.records import triggers
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.context import Context


def store(ctx: Context, tx: Transaction, run: Run, event: bytes) -> None:
    sealed = ctx.keyring.of(run.tenant_id).seal(_label(run), event)
    triggers.put_event(tx, run.tenant_id, run.id, sealed)


def load(ctx: Context, tx: Transaction, run: Run) -> bytes:
    if (sealed := triggers.sealed_event(tx, run.id)) is None:
        raise Conflict(f"The event that started run {run.id} was pruned; send it again.")
    return ctx.keyring.of(run.tenant_id).open(_label(run), sealed)


def _label(run: Run) -> str:
    return f"event/{run.id}"
