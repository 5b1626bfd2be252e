"""Gives each of many customers a tenant, an approved nightly task and a key. Safe to run again."""

import argparse
import json

from midwatch import Client


def provision(customer: Client, minute: int) -> str | None:
    """The customer's key, unless it has one already."""
    digest = {
        "command": 'mkdir -p digests && ls -R > "digests/$MIDWATCH_DATE.txt"',
        "write": ["digests/"],
        "schedule": f"{minute} 3 * * *",
        "timezone": "UTC",
    }
    (task,) = customer.tasks.apply({"digest": digest})
    if task["approved_digest"] != task["digest"]:
        customer.tasks.approve("digest", task["digest"])
    # A developer's key starts runs and reads files, but cannot approve other code.
    return None if any(customer.keys.list()) else customer.keys.create("developer")["key"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--tier", default="free")
    options = parser.parse_args()
    with Client() as operator:
        known = {tenant["name"] for tenant in operator.tenants.list()}
        for number in range(1, options.count + 1):
            name = f"customer-{number:04}"
            if name not in known:
                operator.tenants.create(name, options.tier, billing_id=f"cus_{number:04}")
            if key := provision(operator.for_tenant(name), minute=number % 60):
                print(json.dumps({"tenant": name, "key": key}), flush=True)


if __name__ == "__main__":
    main()
