"""Routes for load balancers and Prometheus. They take no key, and name no tenant."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge

from midwatch.api.dependencies import ContextDep
from midwatch.model.health import Health
from midwatch.service.admin import health
from midwatch.service.context import Context
from midwatch.threads import in_thread

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def ready(ctx: ContextDep, strict: bool = False) -> Response:
    """Unless `strict`, the status tells a load balancer only whether this process can serve.

    While no host can start a sandbox, users still need the API: to see why, or to free space.
    """
    # Not in the server's thread pool, which requests to a service that hangs may have filled.
    found = await asyncio.wrap_future(in_thread(lambda: health.examine(ctx)))
    # The cause is left out because it names internal addresses. `midwatch doctor` shows it.
    checks = {name: "failing" if found.fault(name) else "ok" for name in found.checked}
    passes = found.work_gets_done if strict else found.api_serves
    return JSONResponse(checks, 200 if passes else 503)


@router.get("/metrics")
async def metrics(ctx: ContextDep) -> Response:
    text = await asyncio.wrap_future(in_thread(lambda: _metrics(ctx)))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _metrics(ctx: Context) -> bytes:
    found = health.examine(ctx)
    load = None if found.fault("records") else health.load(ctx)
    return generate_latest(_Gauges(found, load)) + _worker_metrics(ctx.settings.metrics_listen)


@dataclass(frozen=True)
class _Gauges:
    found: Health
    load: health.Load | None

    def collect(self) -> Iterator[Metric]:
        yield Gauge("midwatch_healthy", "Whether work gets done.", self.found.work_gets_done)
        checks = Gauge("midwatch_check_ok", "Whether a health check passes.", labels=["check"])
        for name in self.found.checked:
            checks.add_metric([name], not self.found.fault(name))
        yield checks
        if self.load is None:
            return
        runs = Gauge("midwatch_runs", "Runs that have not ended.", labels=["status"])
        for status, count in self.load.runs.items():
            runs.add_metric([status], count)
        yield runs
        yield Gauge(
            "midwatch_longest_wait_seconds",
            "How long the oldest queued run has waited for a slot.",
            self.load.longest_wait,
        )
        yield Gauge("midwatch_hosts", "Workers that take runs.", self.load.hosts)
        if self.load.last_backup:
            yield Gauge(
                "midwatch_last_backup_timestamp_seconds",
                "When the last good regular backup began.",
                self.load.last_backup.timestamp(),
            )


def _worker_metrics(listen: str | None) -> bytes:
    """The metrics of a worker that shares these settings, so one scrape covers the machine."""
    if listen is None:
        return b""
    try:
        reply = httpx.get(f"http://{listen}/metrics", timeout=3, verify=False, trust_env=False)
        return reply.raise_for_status().content
    except httpx.HTTPError:
        return b""
