"""The API process."""

import uvicorn

from midwatch.api.app import create_app
from midwatch.model.errors import Invalid
from midwatch.service.admin import alerts
from midwatch.service.admin.setup import prepare
from midwatch.service.background import repeating
from midwatch.service.context import open_context
from midwatch.settings import Settings


def serve(settings: Settings) -> None:
    host, _, port = settings.listen.rpartition(":")
    if not (host and port.isdecimal()):
        raise Invalid(f"MIDWATCH_LISTEN is {settings.listen!r}; write it like 127.0.0.1:8420.")
    with open_context(settings) as ctx:
        prepare(ctx)
        with repeating(alerts.jobs(ctx, standby=False)):
            uvicorn.run(
                create_app(ctx),
                host=host.strip("[]"),
                port=int(port),
                log_config=None,
                access_log=False,  # A console's sign-in link would be in it.
                server_header=False,
                timeout_graceful_shutdown=5,
            )
