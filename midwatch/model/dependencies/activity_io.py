"""What passes between `BuildEnvironment` and its activities.

These types are in histories that later releases must replay: add fields only with defaults.
"""

from dataclasses import dataclass

WORKFLOW = "BuildEnvironment"


@dataclass(frozen=True)
class BuildAttempt:
    """One attempt of a build. Every write for it first checks that it is the current one."""

    tenant_id: str
    build_id: str
    number: int
    host_id: str
    grace_seconds: float


@dataclass(frozen=True)
class Conclusion:
    build_id: str
    fault: str | None  # Why the build's last attempt failed.


@dataclass(frozen=True)
class BuildResult:
    digest: str | None
    failure: str | None
