"""Times each activity, and puts its step and run on every line that is logged inside it."""

import time
from typing import Any

import structlog
from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from midwatch.telemetry.metrics import STEP_FAILURES, STEP_SECONDS

_log = structlog.get_logger()


class ObservedSteps(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Observed(next)


class _Observed(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        step = info.activity_type
        context = {"step": step, "workflow_id": info.workflow_id}
        if run_id := next(filter(None, map(_run_id, input.args)), None):
            context["run_id"] = run_id
        began = time.monotonic()
        with bound_contextvars(**context), STEP_SECONDS.labels(step).time():
            try:
                result = await super().execute_activity(input)
            except Exception as error:
                STEP_FAILURES.labels(step).inc()
                _log.warning("step failed", attempt=info.attempt, error=str(error))
                raise
            _log.info("step done", seconds=round(time.monotonic() - began, 3))
            return result


def _run_id(argument: object) -> str | None:
    return getattr(getattr(argument, "attempt", None), "run_id", getattr(argument, "run_id", None))
