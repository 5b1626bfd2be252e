"""The tiers in force. The operator's file is read again whenever it changes."""

from functools import lru_cache
from pathlib import Path
from typing import cast

import structlog

from midwatch.model.access import Caller, Right
from midwatch.model.billing.tiers import BUILT_IN, Tier, parse_tiers
from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.tenants import TierInfo
from midwatch.model.text.escape import decode_file
from midwatch.service.context import Context
from midwatch.settings import Settings

_log = structlog.get_logger()
_last_valid: dict[Path, dict[str, Tier]] = {}


def load(settings: Settings) -> dict[str, Tier]:
    """The tiers that a tenant can be given. Raises Invalid if the file is wrong."""
    path = settings.tiers_file
    if path is None:
        return BUILT_IN
    try:
        _last_valid[path] = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise Invalid(
            f"The tiers file {path} cannot be read ({error.strerror}); check MIDWATCH_TIERS_FILE."
        ) from None
    return _last_valid[path]


def find(ctx: Context, name: str) -> Tier | None:
    try:
        defined = load(ctx.settings)
    except Invalid as error:
        # Keep the last valid tiers, so that a typo in the file does not refuse every run.
        if ctx.settings.tiers_file not in _last_valid:
            raise
        _log.error("tiers_file_ignored", cause=str(error))
        defined = _last_valid[ctx.settings.tiers_file]
    # Tenants that predate the file, such as `default`, keep their built-in tier.
    return defined.get(name) or BUILT_IN.get(name)


def tier_named(ctx: Context, name: str) -> Tier:
    if (tier := find(ctx, name)) is None:
        raise OverLimit(
            f"The tier {name} is no longer in the tiers file; the operator can put it back, or "
            "move the tenant with `midwatch tenant set-tier`."
        )
    return tier


def check_offered(ctx: Context, name: str) -> str:
    defined = load(ctx.settings)
    if name not in defined:
        raise Invalid(f"There is no tier {name[:80]!r}; use one of {', '.join(defined)}.")
    return name


def page(
    ctx: Context, caller: Caller, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[TierInfo]:
    caller.require(Right.OPERATE)
    defined = load(ctx.settings)
    found = [describe(defined[name]) for name in sorted(defined) if name > (after or "")]
    return page_of(found, limit, lambda tier: tier["name"])


def describe(tier: Tier) -> TierInfo:
    return cast(TierInfo, tier.model_dump(mode="json"))


@lru_cache(maxsize=4)
def _parse(data: bytes, source: str) -> dict[str, Tier]:
    return parse_tiers(decode_file(data, source), source)
