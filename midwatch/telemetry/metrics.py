"""A worker's Prometheus metrics, and the small HTTP server that exposes them.

No label names a tenant, a task or a host that a job asked for: such labels have unbounded
cardinality, and whoever scrapes the metrics may not be allowed to see them.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client as prometheus

from midwatch.model.errors import Unavailable

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 7200)

START_DELAY = prometheus.Histogram(
    "midwatch_start_delay_seconds",
    "From when a run was asked for or due to the start of its job.",
    buckets=_SECONDS,
)
STEP_SECONDS = prometheus.Histogram(
    "midwatch_step_seconds", "How long one try of a step took.", ["step"], buckets=_SECONDS
)
STEP_FAILURES = prometheus.Counter(
    "midwatch_step_failures", "Tries of a step that raised an error.", ["step"]
)
POOL_IDLE = prometheus.Gauge("midwatch_pool_idle", "Warm sandboxes that wait for a run.")
POOL_TAKES = prometheus.Counter(
    "midwatch_pool_takes", "Sandboxes given to runs, by whether one was ready.", ["source"]
)
DENIALS = prometheus.Counter(
    "midwatch_egress_denials", "Requests that the gateway refused.", ["reason"]
)


@contextmanager
def serving(listen: str | None) -> Iterator[None]:
    """Answer /metrics, /healthz and /readyz. A worker enters this once it takes runs."""
    if listen is None:
        yield
        return
    host, _, port = listen.rpartition(":")
    try:
        if not host:
            raise ValueError("it names no host")
        server = make_server(host, int(port), _answer, _Server, _Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise Unavailable(
            f"Metrics cannot be served on {listen} ({error}); set MIDWATCH_METRICS_LISTEN to a "
            "free address such as 127.0.0.1:8421."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
    if request["PATH_INFO"] == "/metrics":
        start("200 OK", [("Content-Type", prometheus.CONTENT_TYPE_LATEST)])
        return [prometheus.generate_latest()]
    known = request["PATH_INFO"] in ("/healthz", "/readyz")
    start("200 OK" if known else "404 Not Found", [])
    return []


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Handler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: a line for each scrape would flood the log, and would not be JSON."""
