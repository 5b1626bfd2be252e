"""How fast an installation grows, and how long its disk lets it keep things."""

from dataclasses import dataclass
from datetime import timedelta

from midwatch.model.units import KiB, pluralize, rounded_size

# Measured by `./dev bench capacity`: a small run's rows, and its objects' blocks in MinIO.
RECORD_BYTES_PER_RUN = 8 * KiB
BUCKET_BYTES_PER_RUN = 36 * KiB

_SUGGESTED_DAYS = (365, 180, 90, 30, 14, 7, 3, 1)


@dataclass(frozen=True)
class Growth:
    """What was added in a recent period."""

    period: timedelta
    runs: int
    size: int


def growth_report(growth: Growth, free: int, unlimited_tiers: list[str]) -> str:
    """`unlimited_tiers` are those in use that keep runs or versions for ever."""
    days = growth.period / timedelta(days=1)
    if not (daily := round(growth.size / days)):
        return "nothing was added lately"
    runs = pluralize(round(growth.runs / days), "run")
    rate = f"about {rounded_size(daily)} a day is added, by {runs}"
    if not unlimited_tiers:
        return f"{rate}; every tier in use sets keep_runs and keep_versions"
    if (days_left := free // daily) > 3650:
        return f"{rate}; the disk has room for over ten years of that"
    # Half of the free space is left for growth in the work itself.
    keep = next((n for n in _SUGGESTED_DAYS if n <= days_left / 2), 1)
    return (
        f"{rate}, which fills the disk in {pluralize(days_left, 'day')}; to level it off, set "
        f'keep_runs = "{keep}d" and keep_versions = "{keep}d" for {", ".join(unlimited_tiers)} '
        "in MIDWATCH_TIERS_FILE"
    )
