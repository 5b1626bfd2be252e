import importlib
import pkgutil

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import midwatch.records
from midwatch.records.migrations import migrate
from midwatch.records.migrations.versions import r0011_indexes
from midwatch.records.schema import metadata
from tests.support.postgres import on_both_databases
from tests.support.simulator import Simulator

for module in pkgutil.iter_modules(midwatch.records.__path__):
    importlib.import_module(f"midwatch.records.{module.name}")


@on_both_databases
def test_the_migrations_give_exactly_the_tables_as_they_are_defined(ctx):
    migrate(ctx.db)  # A second time, as every start does.
    with ctx.db.read() as tx:
        context = MigrationContext.configure(tx, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []
        # Alembic does not compare primary keys.
        inspector = sa.inspect(tx)
        for name, table in metadata.tables.items():
            migrated = inspector.get_pk_constraint(name)["constrained_columns"]
            assert migrated == table.primary_key.columns.keys(), name


@on_both_databases
def test_a_run_in_flight_under_schema_0009_goes_on(temporal, ctx, acme):
    sim = Simulator(ctx, slots=1)
    sim.task(acme)
    running, waiting = sim.ask(acme), sim.ask(acme)
    with ctx.db.write("schema") as tx:
        for table, column in [("hosts", "starts"), ("attempts", "placed_at")]:
            tx.exec_driver_sql(f"ALTER TABLE {table} DROP COLUMN {column}")
        for table, columns in r0011_indexes._INDEXES:
            tx.exec_driver_sql(f"DROP INDEX {'_'.join(['ix', table, *columns])}")
        tx.exec_driver_sql("UPDATE alembic_version SET version_num = '0009'")
    migrate(ctx.db)
    sim.slots, sim.starts = 2, 1
    sim.pass_time(0)
    sim.ask_again(acme, waiting)
    assert sim.running() == [running, waiting]
    sim.settle(running)
    assert sim[running].status == "succeeded"


def test_only_the_ledger_and_its_totals_outlive_a_tenant():
    def goes_with_tenant(table):
        owners = (key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE")
        return table.name == "tenants" or any(map(goes_with_tenant, owners))

    kept = {
        name
        for name, table in metadata.tables.items()
        if {"tenant_id", "run_id"} & set(table.c.keys()) and not goes_with_tenant(table)
    }
    assert kept == {"ledger", "totals"}
