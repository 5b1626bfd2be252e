"""Carries what is typed in `try --shell` to the sandbox.

Like every control command, input is a row that the run's host polls for. It therefore needs no
route to the worker. The terminal's output is the run's log.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, Forbidden, RateLimited, SandboxLost, Unavailable
from midwatch.model.runs.run import OPEN
from midwatch.records import runs, tries
from midwatch.records.runs import Run
from midwatch.sandbox.guest import Sandbox
from midwatch.service import access
from midwatch.service.background import in_background
from midwatch.service.context import Context

_POLL_SECONDS = 0.02
_MAX_WAITING = 200


def send(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    run_id: str,
    number: int,
    data: bytes,
    size: tuple[int, int],
) -> None:
    """Each `number` is typed once, and only if no later one was, so a request can be repeated."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    key = ctx.keyring.of(tenant.id)
    with ctx.db.write(tenant.id) as tx:
        run = runs.named(tx, tenant.id, run_id)
        if not run.shell or run.status not in OPEN:
            raise Conflict(
                f"Run {run.id} has no open shell; start one with `midwatch try --shell`."
            )
        if run.actor != caller.actor:
            raise Forbidden(f"That shell belongs to {run.actor}; start your own.")
        if tries.count_input(tx, run.id) >= _MAX_WAITING:
            raise RateLimited("The shell has not taken the earlier input yet; try again shortly.")
        sealed = key.seal(_context(run.id, number), data)
        tries.add_input(tx, tries.Input(run.id, number, sealed, *size))


@contextmanager
def attached(ctx: Context, run: Run, sandbox: Sandbox) -> Iterator[None]:
    """Give the job a terminal if the run has a shell. Enter this before the job starts."""
    if run.shell is None:
        yield
        return
    sandbox.type_input(0, b"", run.shell["rows"], run.shell["columns"])
    over = threading.Event()

    def forward() -> None:
        with suppress(SandboxLost):  # The job's supervisor sees that too, and reports it.
            while not over.wait(_POLL_SECONDS):
                with suppress(Unavailable):
                    _forward_waiting(ctx, run, sandbox)

    in_background(forward, run.id)
    try:
        yield
    finally:
        over.set()


def _forward_waiting(ctx: Context, run: Run, sandbox: Sandbox) -> None:
    with ctx.db.read() as tx:
        waiting = tries.waiting_input(tx, run.id)
    for _, number, sealed, rows, columns in waiting:
        data = ctx.keyring.of(run.tenant_id).open(_context(run.id, number), sealed)
        sandbox.type_input(number, data, rows, columns)
    if waiting:
        with ctx.db.write(run.tenant_id) as tx:
            tries.remove_input(tx, run.id, up_to=waiting[-1].number)


def _context(run_id: str, number: int) -> str:
    return f"terminal input/{run_id}/{number}"
