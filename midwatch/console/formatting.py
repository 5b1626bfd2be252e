"""Template filters that format times, amounts and outcomes."""

from datetime import datetime
from decimal import Decimal

from markupsafe import Markup, escape

from midwatch.model.runs.run import Record
from midwatch.model.text.hidden_chars import reveal
from midwatch.model.units import rounded_size

# Flash messages after a form. The URL carries only the key, so a link cannot inject text.
DONE = {
    "approved": "Approved. This revision runs from now on.",
    "revoked": "Approval withdrawn. Nothing of this task runs.",
    "allowed": "Allowed. The job continues.",
    "denied": "Denied.",
    "cancelled": "The run was told to stop.",
    "paused": "Paused.",
    "resumed": "Resumed.",
    "restricted": "Restricted. No later request can use what you withdrew.",
    "uploaded": "Uploaded.",
    "restored": "Restored, as a new version. The one before is still in the history.",
    "unchanged": "That is already what the workspace holds, so there is no new version.",
}
_DAYS = {-1: "yesterday", 0: "today", 1: "tomorrow"}
_NUMBERS = {"1": "One", "2": "Two", "3": "Three", "4": "Four", "5": "Five", "6": "Six"}
_REASONS = {
    "timeout": "timed out",
    "out_of_memory": "out of memory",
    "disk_limit": "disk full",
    "gate_denied": "denied at a gate",
    "missed": "missed",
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


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spell_count(text: str) -> str:
    """For the start of a sentence: `2 runs` becomes `Two runs`."""
    count, _, rest = text.partition(" ")
    return f"{_NUMBERS.get(count, count)} {rest}"


def size(amount: float) -> str:
    return rounded_size(round(amount)).replace(".0 ", " ")


def outcome(run: Record) -> str:
    return _REASONS.get(run["reason"] or "", run["status"])


def tone(run: Record) -> str:
    """Which of the few colours and shapes stands for this run."""
    if run["reason"] == "missed":
        return "missed"
    tones = {"succeeded": "good", "failed": "bad", "refused": "bad", "running": "live"}
    return (tones | {"waiting": "held", "paused": "held"}).get(run["status"], "idle")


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
    plural,
    spell_count,
    size,
    outcome,
    tone,
    inline_code,
)
