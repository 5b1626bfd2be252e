"""Routes for load balancers and Prometheus. They take no key, and name no tenant."""

from collections.abc import Iterator
from dataclasses import dataclass

import httpx
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge

from midwatch.api.dependencies import ContextDep
from midwatch.service.admin import health

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
def ready(ctx: ContextDep) -> Response:
    # The cause is left out because it names internal addresses. `midwatch doctor` shows it.
    checks = {name: "failing" if fault else "ok" for name, fault in health.faults(ctx).items()}
    return JSONResponse(checks, 503 if "failing" in checks.values() else 200)


@router.get("/metrics")
def metrics(ctx: ContextDep) -> Response:
    shared = generate_latest(_Gauges(health.load(ctx)))
    return Response(
        shared + _worker_metrics(ctx.settings.metrics_listen), 200, None, CONTENT_TYPE_LATEST
    )


@dataclass(frozen=True)
class _Gauges:
    load: health.Load

    def collect(self) -> Iterator[Metric]:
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


def _worker_metrics(listen: str | None) -> bytes:
    """The metrics of a worker that shares these settings, so one scrape covers the machine."""
    if listen is None:
        return b""
    try:
        reply = httpx.get(f"http://{listen}/metrics", timeout=3, verify=False, trust_env=False)
        return reply.raise_for_status().content
    except httpx.HTTPError:
        return b""
