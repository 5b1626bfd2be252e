"""Chooses what `deliver` sends, and queues it in the transaction that ends the run."""

from dataclasses import dataclass, field

from midwatch.model.errors import Damaged
from midwatch.model.files import paths
from midwatch.model.notifications import RESULT
from midwatch.model.runs.deliveries import MAX_FILES, files_to_send
from midwatch.model.runs.run import Delivery
from midwatch.model.task import TaskSpec
from midwatch.records import deliveries, notifications, runs
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.results.products import Products


@dataclass(frozen=True)
class Plan:
    to: tuple[str, ...] | None = None
    files: list[bytes] = field(default_factory=list)
    output_mac: bytes | None = None  # Set if the output is to be the message.
    error: str | None = None


def plan(products: Products, spec: TaskSpec) -> Plan | None:
    """None if there is nothing to send."""
    if (wanted := spec.deliver) is None:
        return None
    ctx, always, mac = products.store.ctx, wanted.when == "always", None
    try:
        files = files_to_send(spec, products.written, products.files if always else {})
        if wanted.output and products.stdout:
            mac = ctx.keyring.of(products.run.tenant_id).mac("output", products.stdout.encode())
    except Damaged as error:
        return Plan(error=str(error))
    with ctx.db.read() as tx:
        output_is_due = mac and (always or mac != deliveries.last_output(tx, products.run))
    return Plan(wanted.to, files, mac) if files or output_is_due else None


def enqueue(ctx: Context, tx: Transaction, run: Run, planned: Plan) -> Run:
    if planned.error:
        return runs.add_warnings(tx, run, [f"Nothing was delivered: {planned.error}"])
    known = [channel.name for channel in notifications.channels_of(tx, run.tenant_id)]
    named = known if planned.to is None else dict.fromkeys(planned.to)
    entries = [_entry(planned, name, exists=name in known) for name in named]
    if run.is_try:
        return _preview(tx, run, planned, entries)
    deliveries.put(tx, run.id, entries)
    if not (channels := [name for name in named if name in known]):
        return runs.add_warnings(tx, run, ["Nothing was delivered, as it has no channel to go to."])
    for channel in channels:
        notifications.add(
            tx,
            None,
            tenant_id=run.tenant_id,
            channel=channel,
            kind=RESULT,
            title=run.task,
            body="",  # The content is read when it is sent, so that it is stored only encrypted.
            run_id=run.id,
            posted_at=ctx.now(),
            send_at=ctx.now(),
        )
    if planned.output_mac:
        deliveries.put_output(tx, run, planned.output_mac)
    files = [file["path"] for file in entries[0]["files"]]
    detail = {"to": channels, "files": files, "output": planned.output_mac is not None}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.delivered", detail, run.id)
    return runs.get(tx, run.id)


def _preview(tx: Transaction, run: Run, planned: Plan, entries: list[Delivery]) -> Run:
    """Record what a try would have sent."""
    for entry in entries:
        entry["status"] = "failed" if entry["error"] else "not_sent"
    deliveries.put(tx, run.id, entries)
    if entries:
        return runs.get(tx, run.id)
    parts = ["the output"] * bool(planned.output_mac)
    parts += map(paths.to_text, planned.files[:MAX_FILES])
    warning = (
        f"It would deliver {', '.join(parts)}, but has no channel; see `midwatch channel add`."
    )
    return runs.add_warnings(tx, run, [warning])


def _entry(planned: Plan, channel: str, *, exists: bool) -> Delivery:
    return {
        "channel": channel,
        "status": "pending" if exists else "failed",
        "output": planned.output_mac is not None,
        "files": [{"path": paths.to_text(p), "sent_as": None} for p in planned.files[:MAX_FILES]],
        "more_files": max(0, len(planned.files) - MAX_FILES),
        "sent_at": None,
        "error": None if exists else "there is no such channel",
    }
