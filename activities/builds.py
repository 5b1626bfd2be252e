"""The activities of `BuildEnvironment`."""

from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from midwatch.activities.threads import blocking, joined
from midwatch.model.dependencies.activity_io import BuildAttempt, BuildResult, Conclusion
from midwatch.service.background import in_background
from midwatch.service.context import Context
from midwatch.service.dependencies import builds
from midwatch.service.dependencies.installation import Installer


class BuildDecisions:
    """Any worker can run these."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def all(self) -> list[Callable[..., Any]]:
        return [self.place_build, self.conclude_build]

    @activity.defn
    async def place_build(self, build_id: str) -> BuildAttempt | None:
        def place() -> BuildAttempt | builds.MustWait | None:
            try:
                return builds.place(self._ctx, build_id)
            except builds.MustWait as wait:
                return wait

        placed = await blocking(place)
        if isinstance(placed, builds.MustWait):  # Retries add nothing to the history.
            raise ApplicationError(str(placed), type="waiting")
        return placed

    @activity.defn
    async def conclude_build(self, conclusion: Conclusion) -> BuildResult:
        return await blocking(lambda: builds.conclude(self._ctx, conclusion))


class BuildSteps:
    def __init__(self, installer: Installer) -> None:
        self._installer = installer

    @activity.defn
    async def install(self, attempt: BuildAttempt) -> None:
        running = in_background(lambda: self._installer.install(attempt))
        await joined(running, lambda: self._installer.progress(attempt))
