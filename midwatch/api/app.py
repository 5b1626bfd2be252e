"""Puts the API together."""

from importlib.metadata import version

from fastapi import FastAPI

from midwatch.api import (
    audit,
    channels,
    codec,
    console,
    control,
    egress,
    environments,
    errors,
    files,
    health,
    images,
    limits,
    model_calls,
    pipelines,
    review,
    runs,
    schedules,
    secrets,
    tasks,
    tenants,
    tries,
    usage,
    webhooks,
)
from midwatch.api.long_polls import LongPolls
from midwatch.console import install as install_console
from midwatch.service.context import Context

_ROUTE_MODULES = (
    tasks,
    tries,
    environments,
    images,
    review,
    runs,
    pipelines,
    webhooks,
    control,
    egress,
    model_calls,
    schedules,
    channels,
    files,
    secrets,
    audit,
    tenants,
    usage,
    console,
    health,
)


def create_app(ctx: Context) -> FastAPI:
    app = FastAPI(
        title="Midwatch",
        version=version("midwatch"),
        docs_url=None,  # FastAPI's documentation pages load their scripts from another host.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": errors.ErrorReply}, "5XX": {"model": errors.ErrorReply}},
    )
    app.state.ctx = ctx
    app.state.long_polls = LongPolls(ctx)
    errors.install(app)
    limits.install(app, ctx)
    for module in _ROUTE_MODULES:
        app.include_router(module.router)
    webhooks.install(app, ctx)
    codec.install(app, ctx)
    install_console(app, ctx)
    return app
