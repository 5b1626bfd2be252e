"""Closes a month: checks that it is final and equals the ledger, then prints the invoices."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal

from midwatch import Client

DOLLARS_PER = {
    "runs": Decimal("0.01"),
    "gib_seconds": Decimal("0.00005"),
    "shared_model_cost_usd": Decimal("1.2"),
}


def ledger(client: Client, month: str) -> Iterator[dict]:
    """A real system would keep the cursor, and not read from the start each time."""
    page = client.usage.events()
    while page["events"]:
        yield from (event["data"] for event in page["events"] if event["time"].startswith(month))
        page = client.usage.events(page["next"])


def charges(lines) -> Counter:
    """Dollars by tenant, not yet rounded. Events and usage rows have the same fields."""
    dollars = Counter()
    for line in lines:
        dollars[line["tenant_id"]] += sum(Decimal(line[k]) * v for k, v in DOLLARS_PER.items())
    return dollars


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("month", help="such as 2027-01")
    month = parser.parse_args().month
    with Client() as client:
        rows = client.usage.list(month, all_tenants=True)
        if still_open := [row["tenant"] for row in rows if not row["final"]]:
            sys.exit(f"{month} is not final yet, for {still_open[0]} at least; try again later.")
        owed = charges(rows)
        if owed != charges(ledger(client, month)):
            sys.exit(f"The usage of {month} does not equal its events; send no invoice.")
    for row in {row["tenant_id"]: row for row in rows}.values():
        dollars = owed[row["tenant_id"]].quantize(Decimal("0.01"), ROUND_HALF_UP)
        invoice = {"tenant": row["tenant"], "billing_id": row["billing_id"], "usd": str(dollars)}
        print(json.dumps(invoice))


if __name__ == "__main__":
    main()
