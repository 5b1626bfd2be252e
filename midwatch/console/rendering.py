"""Templates. Whatever they print is escaped, and invisible characters are shown as code points."""

from pathlib import Path
from secrets import token_hex
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from midwatch.console import charts, formatting, reading
from midwatch.model.reports import audit_text
from midwatch.model.reports.overnight import time_of
from midwatch.model.runs.run import OPEN, WANTS
from midwatch.model.taskfile.validate import short_digest
from midwatch.model.text.hidden_chars import reveal, reveal_line

STATIC = Path(__file__).with_name("static")


def _shown(value: object) -> object:
    if value is None:
        return ""
    return reveal(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    name=reveal_line,
    short=short_digest,
    readable=lambda text: escape(reading.readable(text)),
    share=charts.share,
    time_of=time_of,
    kind_of=reading.kind_of,
    **{each.__name__: each for each in formatting.FILTERS},
)
_templates.tests.update(
    alarming=audit_text.needs_attention,
    open=lambda run: run["status"] in OPEN,
    retriable=formatting.is_retriable,
)
_templates.globals.update(
    WANTS=WANTS,
    DONE=formatting.DONE,
    nonce=lambda: token_hex(8),
    # In the address of each script and style sheet, so that an upgrade empties browsers' caches.
    static_version=int(max(path.stat().st_mtime for path in STATIC.iterdir())),
)


def render(template: str, request: Request, status: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(request=request, **values), status)
