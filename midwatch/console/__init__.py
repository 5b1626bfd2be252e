"""The web console: server-rendered pages that call the same services as the API."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from midwatch.console.pages import (
    audit,
    backfills,
    files,
    gates,
    overnight,
    runs,
    sign_in,
    tasks,
    tenants,
    transcripts,
    usage,
)
from midwatch.console.rendering import STATIC
from midwatch.console.request_context import ConsoleState
from midwatch.model.rate_limit import RateLimiter
from midwatch.service.context import Context


def install(app: FastAPI, ctx: Context) -> None:
    app.state.console = ConsoleState(ctx, RateLimiter(ctx.settings.rate_limit))
    app.mount("/static", StaticFiles(directory=STATIC))
    for module in (
        sign_in,
        overnight,
        tasks,
        backfills,
        runs,
        transcripts,
        gates,
        files,
        usage,
        audit,
        tenants,
    ):
        app.include_router(module.router)
