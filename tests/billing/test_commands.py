import csv
import io
import json

import pytest
from typer.testing import CliRunner

from midwatch.cli.main import app
from midwatch.records import tenants
from tests.billing.entries import finished


@pytest.fixture
def run(url, operator_key):
    def run(line, key=operator_key, code=0):
        env = {"MIDWATCH_URL": url, "MIDWATCH_API_KEY": key}
        result = CliRunner().invoke(app, line, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in line else result

    return run


def test_an_operator_sets_up_a_tenant_and_its_keys(run):
    run("tenant create acme --tier small --billing-id cus_1")
    run("tenant set-tier acme large")
    run("tenant set-billing-id acme cus_2")
    run("tenant suspend acme")
    assert run("tenant ls").stdout.splitlines()[1].split() == [
        "acme",
        "large",
        "cus_2",
        "suspended",
    ]
    assert run("tenant resume acme --json")["suspended"] is False
    assert "runs_per_month 500 unlimited 5" in " ".join(run("tenant tiers").stdout.split())
    assert "use one of small, large, power" in run("tenant create b --tier gold", code=1).stderr

    owner = run("key create --role owner --tenant acme").stdout.strip()
    developer = run("key create --role developer --json", owner)
    assert {key["role"] for key in run("key ls --json", owner)} == {"owner", "developer"}
    assert {key["role"] for key in run("key ls --json")} == {"operator"}
    assert "may not" in run("key ls", developer["key"], code=1).stderr
    assert "spans all tenants" in run("key create --role billing --tenant acme", code=1).stderr
    run(f"key revoke {developer['id']}", owner)
    assert "revoked" in run("usage", developer["key"], code=1).stderr

    run("tenant rm acme")
    assert [tenant["name"] for tenant in run("tenant ls --json")] == ["default"]
    assert "Nothing is pushed" in run("billing status").stdout


def test_usage_shows_a_key_its_own_tenant_and_billing_every_tenant(ctx, acme, run):
    finished(ctx, acme, "backup", sandbox_ms=1500)
    finished(ctx, acme, "report", sandbox_ms=250)
    developer = run("key create --role developer --tenant acme --json")["key"]
    billing = run("key create --role billing --json")["key"]

    line = run("usage", developer).stdout.splitlines()[1]
    assert line.split()[:8] == ["acme", "small", "2025-01", "2", "2", "of", "5", "1.750"]
    by_task = run("usage --by task --json", developer)
    assert [(row["task"], row["sandbox_seconds"]) for row in by_task] == [
        ("backup", "1.500"),
        ("report", "0.250"),
    ]
    assert "only the usage of the tenant acme" in run("usage --all-tenants", developer, 1).stderr
    assert [row["tenant"] for row in run("usage --json", billing)] == ["acme", "default"]
    assert run("usage --month 2020-01 --json", billing) == []
    run("usage --csv --all-tenants --tenant acme", code=2)


def test_the_quota_counts_the_runs_of_every_tier_and_a_reused_name_is_another_tenant(
    ctx, acme, run
):
    def lines():
        return " ".join(run("usage --all-tenants").stdout.split())

    run("tenant set-tier acme large")
    finished(ctx, acme)
    finished(ctx, acme)
    run("tenant set-tier acme small")
    finished(ctx, acme)
    assert "acme small 2025-01 1 3 of 5" in lines()
    run("tenant rm acme")
    run("tenant create acme --tier small")
    with ctx.db.read() as tx:
        second = tenants.find(tx, "acme")
    finished(ctx, second)
    assert f"acme (removed, {acme.id}) small 2025-01 1 3 of 5" in lines()
    assert "acme small 2025-01 1 1 of 5" in lines()


@pytest.mark.parametrize("billing_id", ['=HYPERLINK("x","y")', "+1", "-1+1", "@SUM(A1)"])
def test_no_cell_of_the_csv_is_a_formula(ctx, clock, client, run, billing_id):
    client.tenants.create("acme", "small", billing_id)
    with ctx.db.read() as tx:
        acme = tenants.find(tx, "acme")
    finished(ctx, acme, sandbox_ms=1500)
    text = run("usage --csv --tenant acme").stdout_bytes.decode("ascii")
    assert text == "".join(f"{line}\r\n" for line in text.splitlines())
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["billing_id"], row["sandbox_seconds"]) == (f"'{billing_id}", "1.500")
    assert (row["tenant"], row["final"], row["runs_limit"]) == ("acme", "false", "5")
