"""Billing periods: calendar months in UTC, written like `2027-01` so that they sort."""

import re
from datetime import UTC, datetime, timedelta

from midwatch.model.errors import Invalid

_MONTH = re.compile(r"2[0-9]{3}-(0[1-9]|1[0-2])")


def check_month(text: str) -> str:
    if not _MONTH.fullmatch(text):
        raise Invalid(f"{text[:40]!r} is not a month; write it like 2027-01.")
    return text


def day_of(time: datetime) -> str:
    return time.astimezone(UTC).date().isoformat()


def month_of(time: datetime) -> str:
    return day_of(time)[:7]


def start_of(month: str) -> datetime:
    return datetime.fromisoformat(f"{month}-01T00:00Z")


def end_of(month: str) -> datetime:
    """The first instant of the next month."""
    return (start_of(month) + timedelta(days=31)).replace(day=1)
