"""The stored form of the gateway's decisions. Its size is bounded, whatever a job sends."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired

from typing_extensions import TypedDict

from midwatch.model.units import MiB

# Audit entries per run. Each outcome has its own limit, so neither crowds out the other.
MAX_ENTRIES = {
    "allowed": 1000,
    "denied": 500,
    "declined": 100,
    "allowed tool": 10_000,
    "denied tool": 1000,
}
MAX_KINDS = 100  # Distinct denials, and distinct summary keys.
OTHERS = "other requests"
USE_HTTP = "use_http"  # For a WebSocket whose calls the job may send over HTTP.
NO_SETTINGS = "no_settings"  # For a client that asks for the settings of a shared key's account.
DECLINED = (USE_HTTP, NO_SETTINGS)  # Harmless to the job, so not counted as denials.

_LARGE_UPLOAD = 32 * MiB

REMEDIES = {
    "budget": "The task's `budget` or `monthly_budget` was used up; raise it for later runs.",
    "client_tls": "Add /etc/ssl/certs/midwatch.pem to the certificates that the client trusts. If "
    "it pins its server's, and that is not a model provider, allow tcp://HOST:443 instead.",
    "mcp_bypass": "This could get round the task's `mcp` tool list. Send UTF-8 JSON to the "
    "server's `url`.",
    "mcp_tool": "To permit it, add the tool to that server's `tools` or `ask`, under `mcp`.",
    "no_price": "No price is known for the model, so no limit could hold. The operator can set "
    "one in MIDWATCH_MODEL_PRICES.",
    "shared_route": "A shared key is for inference alone. Set a key of your own with "
    "`midwatch secret set`.",
    "shared_spend": "The tier's shared_spend_per_month was used up. Set a key of your own with "
    "`midwatch secret set`.",
    "unmeterable": "Midwatch could not count this call. Send uncompressed JSON, leave out "
    "`background`, and ask for the whole reply.",
    "unmetered": "Midwatch cannot count what this route costs. Use one that it meters, such as "
    "chat completions, responses or messages.",
    "unmetered_tool": "The request lets the provider run a tool whose fee Midwatch cannot count, "
    "such as code execution. Leave that tool out.",
}


class Denial(TypedDict):
    request: str
    reason: str
    count: int
    allow: str | None  # The line that would permit it, if one would.
    remedy: NotRequired[str]  # What to do, where no line would.


class DenialKind(NamedTuple):
    request: str
    reason: str
    allow: str | None


@dataclass
class Batch:
    allowed: int = 0
    denied: int = 0
    sent: int = 0
    received: int = 0
    entries: list[dict[str, Any]] = field(default_factory=list)  # For the audit log.
    summary: Counter[str] = field(default_factory=Counter)  # Requests beyond MAX_ENTRIES.
    denials: Counter[DenialKind] = field(default_factory=Counter)
    expected: dict[str, int] = field(default_factory=dict)  # Statuses, by `expect.requests` entry.

    def __bool__(self) -> bool:
        return bool(self.allowed or self.denied or self.sent or self.received or self.entries)


def entry_limit(outcome: str, *, is_tool_call: bool) -> str:
    """The key in MAX_ENTRIES that an audit entry counts toward."""
    return f"{outcome} tool" if is_tool_call else outcome


def is_unusual_upload(sent: int, earlier: Callable[[], Sequence[int]]) -> bool:
    """Whether a run has sent much, and much more than the task's last runs did."""
    return sent >= _LARGE_UPLOAD and sent > 2 * max(earlier(), default=0)
