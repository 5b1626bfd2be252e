"""The audit trail, as users see it."""

from typing import Any

from typing_extensions import TypedDict


class Entry(TypedDict):
    seq: int
    time: str
    actor: str
    run: str | None
    kind: str
    detail: dict[str, Any]


class Fault(TypedDict):
    seq: int  # The first entry that it concerns.
    message: str


class Verification(TypedDict):
    ok: bool
    entries: int
    head: str  # Names the newest entry. Kept elsewhere, it pins all up to there.
    anchored: int | None  # The entry up to which the bucket vouches for the trail.
    problems: list[Fault]
