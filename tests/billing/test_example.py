import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from midwatch import Client
from midwatch.records import tenants
from tests.billing.entries import admit, finished, settle

EXAMPLE = Path(__file__).parents[2] / "examples" / "saas"


def test_the_example_provisions_tenants_and_closes_their_month(temporal, ctx, clock, url, client):
    def script(name, *arguments, role):
        env = os.environ | {
            "MIDWATCH_URL": url,
            "MIDWATCH_API_KEY": client.keys.create(role)["key"],
        }
        argv = [sys.executable, EXAMPLE / name, *arguments]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    some, _ = script("provision.py", "--count=2", "--tier=small", role="operator")
    rest, errors = script("provision.py", "--count=12", "--tier=small", role="operator")
    assert (len(some), len(rest), errors) == (2, 10, "")
    with Client(url, rest[-1]["key"]) as customer:
        (task,) = customer.tasks.list()
    assert task["approved_digest"] == task["digest"]
    assert task["next_run"] == "2025-01-16T03:12:00.000000Z"

    with ctx.db.read() as tx:
        first = tenants.find(tx, "customer-0001")
    finished(ctx, first, sandbox_ms=400_000, shared_model_cost=Decimal("0.5"))
    late = admit(ctx, first)
    clock.set("2025-02-01T00:00")
    assert (
        "not final yet, for customer-0001" in script("close_month.py", "2025-01", role="billing")[1]
    )
    settle(ctx, late)
    invoices, errors = script("close_month.py", "2025-01", role="billing")
    assert errors == ""
    assert invoices[:2] == [
        {"tenant": "customer-0001", "billing_id": "cus_0001", "usd": "0.63"},
        {"tenant": "customer-0002", "billing_id": "cus_0002", "usd": "0.00"},
    ]
