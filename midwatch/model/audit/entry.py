"""The audit log, as users see it."""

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
    head: str  # A checkpoint of the newest entry, to keep elsewhere and verify against later.
    anchored: int | None  # The newest entry that the anchor in the bucket covers.
    problems: list[Fault]
    trimmed: int  # How many of the oldest entries retention has removed. They are not in `entries`.
    warnings: list[str]
