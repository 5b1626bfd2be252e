"""The web console: pages rendered on the server, over the use cases that the API calls too."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from midwatch.console.pages import (
    audit,
    files,
    gates,
    overnight,
    runs,
    sign_in,
    tasks,
    tenants,
    usage,
)
from midwatch.console.rendering import STATIC
from midwatch.console.request_context import Premises
from midwatch.model.rate_limit import Rates
from midwatch.service.context import Context


def install(app: FastAPI, ctx: Context) -> None:
    app.state.console = Premises(ctx, Rates(ctx.settings.rate_limit))
    app.mount("/static", StaticFiles(directory=STATIC))
    for area in (sign_in, overnight, tasks, runs, gates, files, usage, audit, tenants):
        app.include_router(area.router)
