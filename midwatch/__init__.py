"""Midwatch runs scheduled background jobs that nobody should trust.

The names here, and what `Client` leads to, are the public interface. The rest is private.
"""

from typing import TYPE_CHECKING, Any

from midwatch.model.errors import (
    Conflict,
    Damaged,
    Forbidden,
    Invalid,
    MidwatchError,
    NotFound,
    OverLimit,
    RateLimited,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "Client",
    "Conflict",
    "Damaged",
    "Forbidden",
    "Invalid",
    "MidwatchError",
    "NotFound",
    "OverLimit",
    "RateLimited",
    "Unauthenticated",
    "Unavailable",
]

if TYPE_CHECKING:
    from midwatch.client import Client
else:
    # Every process imports this module, Temporal's workflow sandbox included; few need the client.
    def __getattr__(name: str) -> Any:
        if name != "Client":
            raise AttributeError(f"module 'midwatch' has no attribute {name!r}")
        from midwatch.client import Client

        return Client
