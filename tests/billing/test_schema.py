import importlib
import pkgutil

import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

import midwatch.records
from midwatch.records import migrations
from midwatch.records.migrations import migrate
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


def downgrade(tx, revision):
    """Drop the indexes, columns and tables that later migrations added."""
    old, now, config = sa.MetaData(), sa.MetaData(), Config()
    config.set_main_option("script_location", migrations.__path__[0])
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as reference:
        config.attributes["connection"] = reference
        command.upgrade(config, revision)
        old.reflect(reference)
    now.reflect(tx)
    for table in reversed(now.sorted_tables):
        if (before := old.tables.get(table.name)) is None:
            table.drop(tx)
            continue
        for index in {i.name for i in table.indexes} - {i.name for i in before.indexes}:
            tx.exec_driver_sql(f"DROP INDEX {index}")
        for column in set(table.c.keys()) - set(before.c.keys()):
            tx.exec_driver_sql(f'ALTER TABLE {table.name} DROP COLUMN "{column}"')
    tx.exec_driver_sql(f"UPDATE alembic_version SET version_num = '{revision}'")


@on_both_databases
def test_a_run_in_flight_under_schema_0009_goes_on(temporal, ctx, acme):
    sim = Simulator(ctx, slots=1)
    sim.task(acme)
    running, waiting = sim.ask(acme), sim.ask(acme)
    with ctx.db.write("schema") as tx:
        downgrade(tx, "0009")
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
