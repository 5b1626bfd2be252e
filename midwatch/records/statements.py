"""The commonest statements, each built once, since building one costs more than running it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import sqlalchemy as sa

from midwatch.records.database import Transaction, upsert_in

Query = sa.Select[*tuple[Any, ...]]
Row = sa.Row[*tuple[Any, ...]]

_MAX_PARAMETERS = 10_000


def select(tx: Transaction, query: Query, /, **equal: Any) -> list[Row]:
    """The rows of a constant query whose columns have these values."""
    given = {name: value for name, value in equal.items() if value is not None}
    nulls = tuple(name for name in equal if name not in given)
    return list(tx.execute(_select(query, tuple(given), nulls), given))


def first(tx: Transaction, query: Query, /, **equal: Any) -> Row | None:
    return next(iter(select(tx, _first(query), **equal)), None)


def update(tx: Transaction, table: sa.Table, values: Mapping[str, Any], /, **key: Any) -> Row:
    """Change the one row that has this key, and give it as it is then."""
    found_by = {f"key_{name}": value for name, value in key.items()}
    return tx.execute(_update(table, tuple(key)), {**values, **found_by}).one()


def put(tx: Transaction, table: sa.Table, /, **row: Any) -> None:
    """Insert a row, or set these columns of the one that has its primary key."""
    tx.execute(_put(tx.dialect.name, table, tuple(row)), row)


def put_all(tx: Transaction, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Like `put`, for rows that all have the same columns."""
    if rows:
        tx.execute(_put(tx.dialect.name, table, tuple(rows[0])), rows)


def among(
    tx: Transaction, query: Query, column: sa.Column[str], values: Iterable[str]
) -> list[Row]:
    """The rows in which the column has one of these values, however many there are."""
    rows, left = list[Row](), iter(values)
    while batch := list(islice(left, _MAX_PARAMETERS)):
        rows += tx.execute(query.where(column.in_(batch))).all()
    return rows


@lru_cache
def _select(query: Query, names: tuple[str, ...], nulls: tuple[str, ...]) -> Query:
    return query.filter_by(**{name: sa.bindparam(name) for name in names}, **dict.fromkeys(nulls))


@lru_cache
def _first(query: Query) -> Query:
    return query.limit(1)


@lru_cache
def _update(table: sa.Table, key: tuple[str, ...]) -> sa.Update:
    found = (table.c[name] == sa.bindparam(f"key_{name}") for name in key)
    return sa.update(table).where(*found).returning(table)


@lru_cache
def _put(dialect: str, table: sa.Table, names: tuple[str, ...]) -> sa.Insert:
    insert = upsert_in(dialect, table)
    changed = {name: insert.excluded[name] for name in names if name not in table.primary_key.c}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=changed)
