"""Transactions, with one rule for concurrency: writers of the same scope take turns."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from midwatch.model.errors import Invalid, Unavailable

Transaction = sa.Connection

_BUSY_SECONDS = 60


class Database:
    def __init__(self, url: str) -> None:
        self._engine = _engine(url)
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        # SQLite makes a second writer sleep and poll. Threads of one process queue here instead.
        self._turn: AbstractContextManager[Any] = (
            threading.Lock() if self._is_sqlite else nullcontext()
        )

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """One consistent view, which blocks no writer."""
        with self._connection() as tx:
            if self._is_sqlite:
                tx.exec_driver_sql("BEGIN")
            else:
                tx.execution_options(isolation_level="REPEATABLE READ")
            yield tx

    @contextmanager
    def write(self, scope: str) -> Iterator[Transaction]:
        """A transaction that no other of the same scope overlaps. Never nest two.

        The scope is a tenant's id, or a fixed word for what tenants share. What such a transaction
        has read of its scope stays true until it commits, so a check and its write cannot race.
        """
        with self._turn, self._connection() as tx:
            if self._is_sqlite:
                tx.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                key = sa.func.hashtextextended(scope, 0)
                tx.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
            yield tx
            tx.commit()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connection(self) -> Iterator[Transaction]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.OperationalError as error:
            cause = str(error.orig).partition("\n")[0]
            raise Unavailable(
                f"The database failed ({cause}); run `midwatch doctor` to find the cause."
            ) from error


def upsert(tx: Transaction, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return upsert_in(tx.dialect.name, table)


def upsert_in(dialect: str, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def _engine(text: str) -> sa.Engine:
    scheme, _, rest = text.partition("://")
    # Without hide_parameters, an error would copy a row's values into the log.
    options: dict[str, Any] = {"hide_parameters": True, "pool_size": 8, "max_overflow": 56}
    if scheme in ("postgres", "postgresql", "postgresql+psycopg"):
        return sa.create_engine(f"postgresql+psycopg://{rest}", pool_pre_ping=True, **options)
    if scheme != "sqlite" or not rest.startswith("/"):
        raise Invalid("MIDWATCH_DATABASE_URL must start with postgresql:// or sqlite:///; mend it.")
    path = Path(rest[1:])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _BUSY_SECONDS},
        pool_use_lifo=True,  # The connection that wrote last still has the pages.
        **options,
    )
    sa.event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # We say BEGIN ourselves; the driver says it too late.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
