"""Every row of one database into an empty one of the same schema, on SQLite or PostgreSQL."""

import importlib
import pkgutil

import sqlalchemy as sa

from midwatch import records
from midwatch.records.database import Transaction
from midwatch.records.schema import metadata

_ROWS_AT_ONCE = 2000


def copy_rows(source: Transaction, target: Transaction) -> None:
    for module in pkgutil.iter_modules(records.__path__):  # Each adds its tables to the metadata.
        importlib.import_module(f"{records.__name__}.{module.name}")
    for table in metadata.sorted_tables:
        query = sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        insert = sa.insert(sa.table(table.name, *map(_exact, table.columns)))
        for rows in source.execute(query).mappings().partitions():
            target.execute(insert, [dict(row) for row in rows])
        serial = table.autoincrement_column
        if serial is not None and target.dialect.name == "postgresql":
            sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))


def _exact(column: sa.Column[object]) -> sa.ColumnClause[object]:
    """Left to itself, a JSON column would turn NULL into the JSON value null."""
    is_json = isinstance(column.type, sa.JSON)
    return sa.column(column.name, sa.JSON(none_as_null=True) if is_json else column.type)
