"""Durations, sizes, times and money, as people type and read them."""

import re
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

from midwatch.model.errors import Invalid

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,6})?) *([wdhms]) *")
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?")
_MAX_DURATION = timedelta(days=36_500)

_BINARY = {"TiB": TiB, "GiB": GiB, "MiB": MiB, "KiB": KiB}
_DECIMAL = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
_BYTES = {unit.lower(): size for unit, size in (_BINARY | _DECIMAL).items()}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,6})?) *([a-z]+)")


def parse_duration(text: str) -> timedelta:
    """Read `90s`, `10m` or `1h30m`. A bare number is refused, as it could mean any unit."""
    plain = text.strip().lower()
    if not plain or _DURATION_PART.sub("", plain):
        raise Invalid(f"{text!r} is not a duration; write it like 90s, 10m or 1h30m.")
    seconds = sum(Decimal(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(plain))
    if seconds > _MAX_DURATION.total_seconds():
        raise Invalid(f"{text!r} is over a hundred years; give a shorter duration.")
    return timedelta(seconds=float(seconds))


def format_duration(duration: timedelta) -> str:
    """The text that `parse_duration` reads back as the same duration."""
    hours, rest = divmod(duration, timedelta(hours=1))
    minutes, rest = divmod(rest, timedelta(minutes=1))
    seconds = f"{rest.total_seconds():f}".rstrip("0").rstrip(".")
    parts = ((str(hours), "h"), (str(minutes), "m"), (seconds, "s"))
    return "".join(n + unit for n, unit in parts if n != "0") or "0s"


def parse_size(text: str) -> int:
    """Read `512MiB` or `2GB` as a number of bytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise Invalid(f"{text!r} is not a size; write it like 512MiB or 2GB.")
    return int(Decimal(match[1]) * _BYTES[match[2]])


def format_size(size: int) -> str:
    """The text that `parse_size` reads back as the same size."""
    units = sorted((_BINARY | _DECIMAL).items(), key=lambda unit: -unit[1])
    return next((f"{size // n}{unit}" for unit, n in units if size >= n and size % n == 0), "0B")


def rounded_size(size: int) -> str:
    """A size rounded for display: `3.4 MiB`."""
    return next((f"{size / n:.1f} {unit}" for unit, n in _BINARY.items() if size >= n), f"{size} B")


def parse_time(text: str, now: datetime, *, ahead: bool) -> datetime:
    """Read a date and time, a time of day, or a duration: all as seen from `now`, in its zone.

    The last two lie after `now` if `ahead` is set, and otherwise before it.
    """
    text, sign = text.strip(), 1 if ahead else -1
    try:
        if _TIME_OF_DAY.fullmatch(text):
            moment = datetime.combine(now.date(), time.fromisoformat(text.zfill(5)), now.tzinfo)
            return moment if (moment > now) == ahead else moment + timedelta(days=sign)
        if _DURATION_PART.match(text.removeprefix("+")):
            return now.astimezone(UTC) + sign * parse_duration(text.removeprefix("+"))
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or now.tzinfo).astimezone(UTC)
    except (ValueError, OverflowError):
        raise Invalid(
            f"{text!r} is not a time; write it like 03:00, 2027-01-31T03:00Z or 90m."
        ) from None


def format_time(moment: datetime) -> str:
    """RFC 3339 in UTC, with fractions of a second."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def format_seconds(milliseconds: int) -> str:
    """Seconds of usage as an exact decimal string: `4.213`."""
    return f"{Decimal(milliseconds).scaleb(-3):f}"


def format_money(dollars: Decimal) -> str:
    """An exact decimal string, with no exponent and no trailing zeros."""
    return f"{dollars.normalize():f}"


def milliseconds(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)


def pluralize(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
