"""An environment's packages and builds, as users see them."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal

from typing_extensions import TypedDict


class BuildStatus(StrEnum):
    QUEUED = "queued"
    INSTALLING = "installing"
    READY = "ready"
    FAILED = "failed"
    REMOVED = "removed"  # A later build has replaced it, or no task needs it.


UNFINISHED = frozenset({BuildStatus.QUEUED, BuildStatus.INSTALLING})


class Cause(StrEnum):
    """Why a build was started."""

    APPROVAL = "approval"
    RUN = "run"  # A run found no environment.
    UPDATE = "update"
    IMAGE = "image"  # A host's image has another Python, Node, C library or processor.


class Package(TypedDict):
    ecosystem: Literal["python", "node"]
    name: str
    version: str


class PackageChange(TypedDict):
    ecosystem: str
    name: str
    before: str | None
    after: str | None


class BuildView(TypedDict):
    id: str
    workflow_id: str
    status: str
    message: str | None
    requested_at: str
    finished_at: str | None
    changes: list[PackageChange]  # From the environment that it replaced.
    log: str  # The end of the installers' output.
    log_size: int  # How many characters they have printed in all.


class Environment(TypedDict):
    """What a task's runs get now, and its latest build, which may be a later one."""

    task: str
    declared: bool
    digest: str | None  # As `dependencies_digest` in the record of a run.
    size: int
    packages: list[Package]
    build: BuildView | None


def changes(before: Iterable[Package], after: Iterable[Package]) -> list[PackageChange]:
    old, new = _versions(before), _versions(after)
    return [
        {"ecosystem": key[0], "name": key[1], "before": old.get(key), "after": new.get(key)}
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def _versions(packages: Iterable[Package]) -> dict[tuple[str, str], str]:
    """npm may install several versions of one package."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for package in packages:
        found[package["ecosystem"], package["name"]].append(package["version"])
    return {key: ", ".join(sorted(versions)) for key, versions in found.items()}
