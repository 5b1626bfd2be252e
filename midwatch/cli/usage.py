"""Commands: usage."""

import sys
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.units import parse_time, rounded_size

if TYPE_CHECKING:
    from midwatch.model.billing.usage import PushStatus, SetAside, UsageRow

app = typer.Typer()


@command(
    app, example="midwatch usage --by task\nmidwatch usage --month 2027-01 --all-tenants --csv"
)
def usage(
    cli: Invocation,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="In UTC. Default: this month.")
    ] = None,
    by: Annotated[Literal["month", "day", "task"], typer.Option(help="What a row sums.")] = "month",
    all_tenants: Annotated[
        bool, typer.Option("--all-tenants", help="For operator and billing keys.")
    ] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print every column, as CSV.")] = False,
) -> None:
    """Show what was used in a month."""
    if csv and cli.json:
        raise typer.BadParameter("--csv and --json are two formats; choose one.")
    if all_tenants and cli.tenant:
        raise typer.BadParameter("--all-tenants and --tenant cannot be combined; choose one.")
    rows = cli.client.usage.list(month, by=by, all_tenants=all_tenants)
    if csv:
        from midwatch.model.billing.usage_csv import usage_csv

        # As bytes, or Windows would double each carriage return.
        sys.stdout.buffer.write(usage_csv(rows, by).encode())
        return
    cli.show(rows, lambda rows: _lines(rows, by))
    if not rows and not cli.json:
        say(f"Nothing was used {f'in {month}' if month else 'this month'}.")


billing = group(app, "billing", "The push to a billing system.", example="midwatch billing status")


@command(billing, example="midwatch billing status")
def status(cli: Invocation) -> None:
    """Show how far usage has been pushed, and what was set aside."""
    push, set_aside = cli.client.usage.push_status(), cli.client.usage.set_aside()
    cli.show({**push, "parcels": set_aside}, lambda _: _push_lines(push, set_aside))


@command(billing, example="midwatch billing retry")
def retry(cli: Invocation) -> None:
    """Send again what was set aside, to the billing ids that the tenants have now."""
    cli.show(cli.client.usage.retry_set_aside(), lambda push: _push_lines(push, []))


@command(billing, example="midwatch billing resend --tenant acme --since 20d --until 2d")
def resend(
    cli: Invocation,
    since: Annotated[str, typer.Option(metavar="TIME", help="Such as 20d, or a date.")],
    until: Annotated[str, typer.Option(metavar="TIME", help="When the fault was corrected.")],
    meter: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one.")] = None,
) -> None:
    """Send again a tenant's usage that Stripe took and then rejected.

    Name only the period that Stripe did not count, or it is billed twice.
    """
    from tzlocal import get_localzone

    if cli.tenant is None:
        raise typer.BadParameter("Say whose usage to send, with --tenant.")
    now = datetime.now(get_localzone())
    start, end = (parse_time(text, now, ahead=False) for text in (since, until))
    cli.show(cli.client.usage.resend(start, end, meter), lambda push: _push_lines(push, []))


def _push_lines(push: "PushStatus", set_aside: "list[SetAside]") -> Iterable[str]:
    if push["format"] is None:
        yield "Nothing is pushed; set MIDWATCH_BILLING_URL on the server to name a billing system."
        return
    yield "{format}: {sent} sent, {waiting} waiting, {set_aside} set aside".format_map(push)
    if push["trouble"]:
        yield f"The last push did not finish: {push['trouble']}"
    rows = ((p["id"], p["tenant"], local_time(p["time"]), p["why"]) for p in set_aside)
    yield from table(("set aside", "tenant", "time", "why"), rows)


def _lines(rows: "list[UsageRow]", by: str) -> Iterable[str]:
    def cells(row: "UsageRow") -> list[object]:
        limit, counted = row["runs_limit"], row["runs_counted"]
        quota = None if limit is None or counted is None else f"{counted} of {limit}"
        return [
            f"{row['tenant']} (removed, {row['tenant_id']})" if row["removed"] else row["tenant"],
            row["tier"],
            row["day"] or row["task"] or row["month"],
            row["runs"],
            *([quota] if by == "month" else []),
            row["sandbox_seconds"],
            None if by == "task" else rounded_size(row["peak_storage_bytes"]),
            rounded_size(row["egress_bytes"]),
            row["input_tokens"] + row["output_tokens"],
            f"${row['model_cost_usd']}",
            "yes" if row["final"] else "no",
        ]

    runs = ("runs", "quota") if by == "month" else ("runs",)
    header = ("seconds", "storage", "egress", "tokens", "model cost", "final")
    return table(("tenant", "tier", by, *runs, *header), map(cells, rows))
