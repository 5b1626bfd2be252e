"""Template filters that format times, amounts and outcomes."""

import re
from datetime import datetime
from decimal import Decimal

from markupsafe import Markup, escape

from midwatch.model.reports.overnight import SKIPS
from midwatch.model.runs.run import OPEN, Record, went_well
from midwatch.model.text.hidden_chars import reveal
from midwatch.model.units import pluralize, rounded_size

# Flash messages after a form. The URL carries only the key, so a link cannot inject text.
DONE = {
    "approved": "Approved. This revision runs from now on.",
    "revoked": "Approval withdrawn. Nothing of this task runs.",
    "closed": "That gate was already closed, so your answer changed nothing.",
    "cancelled": "The run was told to stop.",
    "paused": "You paused the schedule.",
    "resumed": "You resumed the schedule.",
    "restricted": "Restricted. No later request can use what you withdrew.",
    "restored": "Restored, as a new version. The one before is still in the history.",
    "unchanged": "That is already what the workspace holds, so there is no new version.",
}
_DAYS = {-1: "yesterday", 0: "today", 1: "tomorrow"}
_UNANSWERED = re.compile(r"(Its \w+ were|The job exited with \d+ after this step was) not allowed")
_REASONS = {
    "timeout": "timed out",
    "out_of_memory": "out of memory",
    "disk_limit": "disk full",
    "gate_denied": "denied at a gate",
    "missed": "missed",
    "expectation": "expectation not met",
    "nothing_to_do": "nothing to do",
    "replaced": "replaced",
}


def local(time: str | datetime, now: datetime) -> datetime:
    moment = datetime.fromisoformat(time) if isinstance(time, str) else time
    return moment.astimezone(now.tzinfo)


def when(time: str | datetime, now: datetime) -> str:
    """`today 03:00`, `Tue 5 Jan 03:00`, or with the year if that is another."""
    moment = local(time, now)
    day = _DAYS.get((moment.date() - now.date()).days) or f"{moment:%a} {moment.day} {moment:%b}"
    far = moment.year != now.year and day not in _DAYS.values()
    return f"{day}{f' {moment.year}' * far} {moment:%H:%M}"


def clock(time: str | datetime, now: datetime) -> str:
    return f"{local(time, now):%H:%M:%S}"


def duration(amount: float | str) -> str:
    """A number of seconds."""
    seconds = float(amount)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if seconds < 59.95:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 60, "h"), (minutes % 60, "min"), (rest if minutes < 60 else 0, "s"))
    return " ".join(f"{n:,} {unit}" for n, unit in parts if n)


def money(amount: float | str) -> str:
    dollars = Decimal(amount)
    if 0 < dollars < Decimal("0.0001"):
        return "under $0.0001"
    return f"${dollars:,.4f}" if 0 < dollars < Decimal("0.1") else f"${dollars:,.2f}"


def number(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0")


def size(amount: float) -> str:
    return rounded_size(round(amount)).replace(".0 ", " ")


def outcome(run: Record) -> str:
    if run["reason"] == "gate_denied" and _UNANSWERED.match(run["message"] or ""):
        return "gate timed out"
    return _REASONS.get(run["reason"] or "", run["status"])


def tone(run: Record) -> str:
    """Which of the few colours and shapes stands for this run."""
    if run["reason"] in SKIPS:
        return "missed"
    tones = {"succeeded": "good", "failed": "bad", "refused": "bad", "running": "live"}
    return (tones | {"waiting": "held", "paused": "held"}).get(run["status"], "idle")


def is_retriable(run: Record) -> bool:
    """Whether to offer Retry. A run skipped for its parent starts when the parent is retried."""
    is_unsuccessful = run["status"] not in OPEN and not went_well(run["status"], run["reason"])
    return is_unsuccessful and run["reason"] != "upstream"


def inline_code(message: str) -> Markup:
    """Render a message as HTML, with the text in backticks as <code>."""
    parts = enumerate(reveal(message).split("`"))
    return Markup("").join(Markup("<code>%s</code>") % p if n % 2 else escape(p) for n, p in parts)


FILTERS = (
    local,
    when,
    clock,
    duration,
    money,
    number,
    pluralize,
    size,
    outcome,
    tone,
    inline_code,
)
