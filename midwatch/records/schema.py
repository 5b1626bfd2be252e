"""What all tables share. Column types here behave alike on SQLite and PostgreSQL."""

from dataclasses import asdict
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from midwatch.model.runs.run import CausedByJob, Outcome, Reason, Status

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)

# SQLite auto-increments only a column declared as INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class Time(sa.TypeDecorator[datetime]):
    """An instant. SQLite has no zones, so both databases hold UTC."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Money(sa.TypeDecorator[Decimal]):
    """Dollars, as a whole number of 10^-12. SQLite would add up a decimal column in floats."""

    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else round(Decimal(value).scaleb(12))

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> Decimal | None:
        return None if value is None else Decimal(value).scaleb(-12)


class OutcomeJson(sa.TypeDecorator[Outcome]):
    impl = sa.JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Outcome | None, dialect: sa.Dialect) -> Any:
        return value and asdict(value) | {"caused_by_job": isinstance(value, CausedByJob)}

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Outcome | None:
        if value is None:
            return None
        reason = value["reason"] and Reason(value["reason"])
        kind = CausedByJob if value.get("caused_by_job") else Outcome
        return kind(Status(value["status"]), reason, value["message"], value["exit_code"])


def tenant_column(*, primary_key: bool = False) -> sa.Column[str]:
    """The owner of a row, which is deleted with its tenant."""
    owner = sa.ForeignKey("tenants.id", ondelete="CASCADE")
    return sa.Column("tenant_id", sa.Text, owner, nullable=False, primary_key=primary_key)


def run_column(*, primary_key: bool = False) -> sa.Column[str]:
    run = sa.ForeignKey("runs.id", ondelete="CASCADE")
    return sa.Column("run_id", sa.Text, run, nullable=False, primary_key=primary_key)
