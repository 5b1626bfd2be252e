"""Copying every row into an empty database of the same schema, for backup and restore."""

import importlib
import pkgutil
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from midwatch import records
from midwatch.model.errors import Damaged
from midwatch.records import backups
from midwatch.records.backup_leases import leases
from midwatch.records.database import Database, Transaction
from midwatch.records.migrations import migrate
from midwatch.records.schedules import states
from midwatch.records.schema import metadata
from midwatch.records.tenants import tenants
from midwatch.records.versions import versions

_BATCH = 2000


def open_backup(path: Path) -> Database:
    """Open or create a backup's SQLite file, migrated to this release's schema."""
    database = Database(f"sqlite:///{path.absolute()}")
    try:
        migrate(database)
    except sa.exc.DatabaseError:
        database.close()
        raise Damaged(f"The backup's {path.name} is damaged; copy it again.") from None
    return database


def tenant_ids_in(path: Path) -> set[str]:
    """The ids of the tenants in a backup's SQLite file. The file is not migrated."""
    with closing(Database(f"sqlite:///{path.absolute()}")) as database, database.read() as tx:
        return set(tx.scalars(sa.select(tenants.c.id)))


def copy_rows(source: Transaction, target: Transaction) -> None:
    for module in pkgutil.iter_modules(records.__path__):  # Each adds its tables to the metadata.
        importlib.import_module(f"{records.__name__}.{module.name}")
    for table in metadata.sorted_tables:
        query = sa.select(table).execution_options(yield_per=_BATCH)
        insert = sa.insert(sa.table(table.name, *map(_null_preserving, table.columns)))
        for rows in source.execute(query).mappings().partitions():
            target.execute(insert, [dict(row) for row in rows])
        serial = table.autoincrement_column
        if serial is not None and target.dialect.name == "postgresql":
            sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))


def mark_unsynced(tx: Transaction) -> None:
    """After a restore, the bucket may lack the version markers, and Temporal the schedules."""
    tx.execute(sa.update(versions).values(marked=False))
    tx.execute(sa.update(states).values(set_at=None, pause_unsent=True))
    tx.execute(sa.delete(leases))  # The backup has a copy of its own lease.
    backups.remove_plan(tx)  # It names a host of the old installation.


def _null_preserving(column: sa.Column[object]) -> sa.ColumnClause[object]:
    """By default, a JSON column would turn NULL into the JSON value null."""
    is_json = isinstance(column.type, sa.JSON)
    return sa.column(column.name, sa.JSON(none_as_null=True) if is_json else column.type)
