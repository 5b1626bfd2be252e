"""Admission and `usage` with a million rows in the ledger, against the same with a thousand.

Every row is the measured tenant's own, of this month, and has its run's row too: the worst case.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa

from midwatch.model.runs.run import Status
from midwatch.records.ledger import feed, ledger
from midwatch.records.runs import runs
from midwatch.service.admin import setup
from midwatch.service.billing import usage
from midwatch.service.context import open_context
from midwatch.service.tenants import accounts
from midwatch.service.tenants.api_keys import INSTALLATION
from midwatch.settings import Settings
from midwatch.storage.keyring import new_master_key
from tests.support import services
from tests.support.clock import Clock
from tests.support.postgres import postgres
from tests.support.simulator import Simulator

FEW, MANY, ROUNDS, TARGET = 1_000, 1_000_000, 100, 2


def prepare(exits, home, rows, **values):
    home.mkdir()
    (home / "tiers.toml").write_text("[big]\nruns_per_month = 100_000_000\nconcurrent_runs = 5\n")
    settings = Settings(home=home, s3_bucket=home.name, tiers_file=home / "tiers.toml", **values)
    new_master_key(settings.master_key_path)
    ctx = exits.enter_context(open_context(settings))
    ctx.now = Clock()
    setup.prepare(ctx)
    tenant, sim = accounts.create(ctx, INSTALLATION, "acme", "big"), Simulator(ctx)
    sim.task(tenant)
    sim.finish(sim.ask(tenant))
    with ctx.db.write(tenant.id) as tx:
        multiply(tx, rows)
    return sim, tenant


def multiply(tx, rows):
    """Copy the one real run and its event, in SQL: a million real ones would take hours."""
    first = sa.select(sa.literal_column("1").label("n")).cte(recursive=True)
    numbers = first.union_all(sa.select(first.c.n + 1).where(first.c.n < rows - 1))
    name = sa.cast(numbers.c.n + 10**9, sa.Text)
    for table, unique in ((runs, {"id", "workflow_id"}), (ledger, {"id"})):
        columns = [name.label(c.name) if c.name in unique else c for c in table.c]
        copies = sa.select(*columns).select_from(table.join(numbers, sa.true()))
        tx.execute(sa.insert(table).from_select(table.c.keys(), copies))
    tx.execute(sa.insert(feed).from_select(feed.c.keys(), sa.select(name, numbers.c.n)))
    assert tx.scalar(sa.select(sa.func.count()).select_from(ledger)) == rows
    if tx.dialect.name == "postgresql":
        tx.exec_driver_sql("ANALYZE")  # As autovacuum would have, while the rows came in.


def one_round(sim, tenant):
    began = time.perf_counter()
    run = sim.ask(tenant)
    admitted = time.perf_counter()
    for by in ("month", "day", "task"):
        assert usage.rows(sim.ctx, INSTALLATION, tenant.name, by=by)
    read = time.perf_counter()
    assert sim[run].status is Status.RUNNING
    sim.finish(run)
    return {"admission": admitted - began, "usage": (read - admitted) / 3}


def measure(folder, database, settings):
    with ExitStack() as exits:
        server = exits.enter_context(postgres()) if database == "postgresql" else None
        url = server.new_database if server else lambda: None
        sides = [
            prepare(exits, folder / f"{database}-{rows}", rows, database_url=url(), **settings)
            for rows in (FEW, MANY)
        ]
        # Alternate the two sizes, so that other load on the machine slows both alike.
        return [[one_round(*side) for side in sides] for _ in range(ROUNDS)]


def spread(seconds):
    low, median, high = (1000 * value for value in statistics.quantiles(seconds))
    return f"{median:6.2f} ms ({low:.2f}-{high:.2f})"


def main(databases):
    missed = False
    print(f"Median and quartiles of {ROUNDS}, with {FEW:,} and with {MANY:,} rows")
    with tempfile.TemporaryDirectory() as name, ExitStack() as exits:
        folder = Path(name)
        settings = {}
        for service in (services.minio, services.temporal):
            (home := folder / service.__name__).mkdir()
            settings |= exits.enter_context(service(home)).settings
        for database in databases or ("sqlite", "postgresql"):
            rounds = measure(folder, database, settings)
            for work in ("admission", "usage"):
                few, many = ([each[work] for each in side] for side in zip(*rounds, strict=True))
                ratio = statistics.median(many) / statistics.median(few)
                missed |= ratio > TARGET
                print(f"{database:10} {work:9} {spread(few)}  {spread(many)}  {ratio:.2f}x")
    return f"A ratio is over {TARGET}." if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
