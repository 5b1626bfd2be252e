import importlib
import pkgutil

import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import midwatch.records
from midwatch.records.migrations import migrate
from midwatch.records.schema import metadata
from tests.billing.entries import on_both_databases

for module in pkgutil.iter_modules(midwatch.records.__path__):
    importlib.import_module(f"midwatch.records.{module.name}")


@on_both_databases
def test_the_migrations_give_exactly_the_tables_as_they_are_defined(site):
    migrate(site.db)  # A second time, as every start does.
    with site.db.read() as tx:
        context = MigrationContext.configure(tx, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []
        # Alembic does not compare primary keys.
        inspector = sa.inspect(tx)
        for name, table in metadata.tables.items():
            migrated = inspector.get_pk_constraint(name)["constrained_columns"]
            assert migrated == table.primary_key.columns.keys(), name


def test_only_the_books_of_account_outlive_a_tenant():
    def goes_with_tenant(table):
        owners = (key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE")
        return table.name == "tenants" or any(map(goes_with_tenant, owners))

    kept = {
        name
        for name, table in metadata.tables.items()
        if {"tenant_id", "run_id"} & set(table.c.keys()) and not goes_with_tenant(table)
    }
    assert kept == {"ledger", "totals"}
