"""A run: its states, and the record that users see."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from midwatch.model.files.types import RejectedPath
from midwatch.model.schedules.upcoming import Upcoming


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    SKIPPED = "skipped"


# These hold a slot, unless they have reached the `commit` gate.
ACTIVE = frozenset({Status.RUNNING, Status.WAITING, Status.PAUSED})
OPEN = ACTIVE | {Status.QUEUED}


class Reason(StrEnum):
    EXIT_CODE = "exit_code"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_LIMIT = "disk_limit"
    BUDGET = "budget"
    EXPECTATION = "expectation"
    GAVE_UP = "gave_up"
    MAX_TURNS = "max_turns"
    NOTHING_TO_DO = "nothing_to_do"
    DEPENDENCIES = "dependencies"
    STORAGE = "storage"
    SANDBOX_LOST = "sandbox_lost"
    TERMINATED = "terminated"
    QUOTA = "quota"
    TIER = "tier"
    NOT_APPROVED = "not_approved"
    REVOKED = "revoked"
    GATE_DENIED = "gate_denied"
    OVERLAP = "overlap"
    REPLACED = "replaced"
    MISSED = "missed"
    UPSTREAM = "upstream"
    PLATFORM = "platform"


def went_well(status: str, reason: str | None) -> bool:
    return status == Status.SUCCEEDED or reason == Reason.NOTHING_TO_DO


class Trigger(StrEnum):
    API = "api"
    SCHEDULE = "schedule"
    AFTER = "after"
    TEMPORAL = "temporal"
    TRY = "try"
    BACKFILL = "backfill"
    WEBHOOK = "webhook"
    FILES = "files"


@dataclass(frozen=True)
class Attempt:
    """One attempt of a run. Every write for it first checks that it is the current one."""

    tenant_id: str
    run_id: str
    number: int


@dataclass(frozen=True)
class Outcome:
    """How an attempt, or a whole run, ended."""

    status: Status
    reason: Reason | None = None
    message: str | None = None
    exit_code: int | None = None


class CausedByJob(Outcome):
    """A lost sandbox or a full disk that the job brought about, and that counts as its fault.

    Only the attempt's row keeps this type. The workflow passes on a plain `Outcome`.
    """


class RunFiles(TypedDict):
    added: int
    changed: int
    deleted: int
    conflicts: list[str]
    rejected: list[RejectedPath]


class RunEgress(TypedDict):
    allowed: int
    denied: int


class RunUsage(TypedDict):
    sandbox_seconds: str
    input_tokens: int
    output_tokens: int
    model_cost_usd: str


class DeliveredFile(TypedDict):
    path: str
    sent_as: Literal["message", "attachment", "link", "withheld"] | None  # None until it is sent.


class Delivery(TypedDict):
    """What `deliver` sends to one channel."""

    channel: str
    status: Literal["pending", "sent", "failed", "not_sent"]  # A try sends nothing.
    output: bool  # The job's output is the message.
    files: list[DeliveredFile]
    more_files: int  # These matched too, and are only counted.
    sent_at: str | None
    error: str | None


class Record(TypedDict):
    id: str
    workflow_id: str | None
    tenant: str
    task: str
    workspace: str
    digest: str | None
    pending_digest: str | None
    trigger: str
    pipeline: str  # Shared by the runs that belong together.
    status: str
    reason: str | None
    message: str | None
    exit_code: int | None
    attempts: int
    scheduled_for: str | None
    queued_at: str
    started_at: str | None
    finished_at: str | None
    version: int | None
    image_id: str | None
    dependencies_digest: str | None
    files: RunFiles
    egress: RunEgress
    warnings: list[str]
    usage: RunUsage
    deliveries: list[Delivery]


def no_files() -> RunFiles:
    return {"added": 0, "changed": 0, "deleted": 0, "conflicts": [], "rejected": []}


class Restriction(TypedDict, total=False):
    """What has been withdrawn from a live run."""

    deny: list[str]
    revoke: list[str]
    budget: str | None


class LogChunk(TypedDict):
    attempt: int
    stream: Literal["stdout", "stderr"]
    data: str  # In base64, since a job may print any bytes.


class LogPage(TypedDict):
    chunks: list[LogChunk]
    start: int
    end: int  # The offset to ask for next.
    size: int  # Of the whole log, so far.
    finished: bool  # The run is over, and nothing follows this page.


# Each kind of gate, ending the sentence "The job wants to ...".
WANTS = {
    "install": "install packages",
    "pipe_to_shell": "run a download in a shell",
    "command": "run a command",
    "request": "send a request",
    "unlisted": "send a request that no rule allows",
    "mcp": "call an MCP tool",
    "bulk_delete": "delete most of the workspace",
    "commit": "commit its changes",
}


class GateView(TypedDict):
    id: str
    run: str
    task: str
    kind: str
    detail: str
    asked_at: str
    expires_at: str
    decision: str | None
    decided_by: str | None


class Difference(TypedDict):
    place: str  # A file of the skill, `command` or `settings`.
    change: Literal["added", "changed", "removed"]
    diff: list[str]


class TaskView(Upcoming):
    name: str
    digest: str
    approved_digest: str | None
    workspace: str
    after: str | list[str] | None
    source: str | None  # The file that it was last applied from.
    warnings: list[str]
    # Only `apply` gives these, and it finds the differences only in a dry run.
    action: NotRequired[Literal["created", "updated", "unchanged", "removed"]]
    differences: NotRequired[list[Difference]]
