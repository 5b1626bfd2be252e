"""What a reviewer is shown of a revision. Invisible characters are escaped."""

from typing import Literal

from typing_extensions import TypedDict

Change = Literal["added", "changed", "removed"]


class Flag(TypedDict):
    """Something to look at closely. A flag is a hint, and never stops an approval."""

    kind: str
    place: str  # A file as the job sees it, such as /skill/run.py, or a key of the task.
    line: int | None
    message: str
    excerpt: str


class Permission(TypedDict):
    topic: str
    words: str
    change: Change | None


class Source(TypedDict):
    """A file of the skill, the task's `command`, or the rest of its `settings`."""

    place: str
    size: int
    executable: bool
    sha256: str
    binary: bool  # If so, `lines` has only its printable strings.
    note: str | None
    lines: list[str]
    change: Change | None
    diff: list[str]  # The hunks of a unified diff, if it has changed.


class Review(TypedDict):
    """Each `change` is from the approved revision. With none approved, all are null."""

    task: str
    digest: str
    approved_digest: str | None
    approved_by: str | None
    approved_at: str | None
    description: str | None  # From the skill's SKILL.md. It is not verified.
    sources: list[Source]
    permissions: list[Permission]
    flags: list[Flag]


class TryReview(Review):
    """After a try, each `change` is from that try's revision, and `flags` has only new ones."""

    last_try: str | None  # The caller's last try of the task.


def approval_status(review: Review) -> str:
    """A sentence that says which revision runs now, if any."""
    if review["approved_digest"] is None:
        return "Not approved: nothing of this task runs."
    if review["approved_digest"] == review["digest"]:
        return f"Approved by {review['approved_by']}."
    return "This change waits for approval. Until then, the approved revision keeps running."
