"""The web console: pages rendered on the server, over the use cases that the API calls too."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from midwatch.service.site import Site


def install(app: FastAPI, site: Site) -> None:
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
