"""Transactions, with one rule for concurrency: write transactions of one scope never overlap."""

import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVarTuple

import sqlalchemy as sa
import structlog
from sqlalchemy.dialects import postgresql, sqlite

from midwatch.model.errors import Invalid, Unavailable

Transaction = sa.Connection
Args = TypeVarTuple("Args")

_BUSY_SECONDS = 60
_AFTER_COMMIT = "after_commit"

_log = structlog.get_logger()


class Database:
    """`before_write` is called with each write transaction's scope, before its lock is taken."""

    def __init__(self, url: str, before_write: Callable[[str], None] = lambda _scope: None) -> None:
        self._engine = _engine(url)
        self._before_write = before_write
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        # SQLite makes a second writer sleep and poll. Threads of one process queue here instead.
        self._lock: AbstractContextManager[Any] = (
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
        """A transaction that no other of the same scope overlaps.

        The scope is a tenant's id, or a fixed name for rows that tenants share. What the
        transaction reads of its scope stays true until it commits, so a check and its write cannot
        race. Other writers wait for it, so never nest two, and make no network call in one: use
        `after_commit`.
        """
        self._before_write(scope)
        callbacks: dict[tuple[Any, ...], None] = {}
        with self._lock, self._connection() as tx:
            tx.info[_AFTER_COMMIT] = callbacks
            if self._is_sqlite:
                tx.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                key = sa.func.hashtextextended(scope, 0)
                tx.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
            yield tx
            tx.commit()
        _call_all(callbacks)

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


def after_commit(tx: Transaction, callback: Callable[[*Args], object], *args: *Args) -> None:
    """Call this when the write transaction has committed and released its lock.

    Equal calls are made once. A crash or an outage can skip the call, so the transaction must also
    store what a periodic job needs to make up for it.
    """
    tx.info[_AFTER_COMMIT][callback, *args] = None


def _call_all(callbacks: Iterable[tuple[Any, ...]]) -> None:
    """The commit has succeeded, so a failure here is logged and not raised."""
    for callback, *args in callbacks:
        try:
            callback(*args)
        except Unavailable as error:  # Each further call could wait for the same timeout.
            _log.warning("work after a commit is left to the periodic jobs", error=str(error))
            return
        except Exception:
            _log.exception("work after a commit failed", work=callback.__name__)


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
        raise Invalid("MIDWATCH_DATABASE_URL must start with postgresql:// or sqlite:///; fix it.")
    path = Path(rest[1:])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _BUSY_SECONDS},
        pool_use_lifo=True,  # The most recent connection has a warm page cache.
        **options,
    )
    sa.event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # The driver would send BEGIN only at the first write.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
