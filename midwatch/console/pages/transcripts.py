"""A run's transcript, as a conversation."""

import json
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import JSONResponse

from midwatch.console.request_context import RequestDep
from midwatch.console.routing import Pages
from midwatch.model.llm.transcript import TranscriptEntry, TranscriptPage
from midwatch.service import transcripts
from midwatch.service.runs import requests

router = Pages()

_After = Annotated[int, Query(ge=0, lt=2**31)]
_PREVIEW = 120


@router.get("/runs/{run_id}/transcript")
def show_transcript(req: RequestDep, run_id: str, after: _After = 0) -> Response:
    page = transcripts.read(*req.service_args, run_id, after)
    run = requests.get(*req.service_args, run_id)
    return req.page(
        "transcript.html", run=run, entries=_shown(page), next=page["end"] if page["more"] else None
    )


@router.get("/runs/{run_id}/transcript/news")
def poll_transcript(req: RequestDep, run_id: str, after: _After = 0) -> Response:
    """For the run page's script: the entries after that offset, as HTML."""
    page = transcripts.read(*req.service_args, run_id, after)
    html = bytes(req.page("transcript_entries.html", entries=_shown(page)).body).decode()
    state = {"end": page["end"], "more": page["more"], "finished": page["finished"]}
    return JSONResponse({"html": html, **state})


def _shown(page: TranscriptPage) -> list[dict[str, object]]:
    return [
        {**entry, "body": _body(entry), "preview": _preview(entry)} for entry in page["entries"]
    ]


def _body(entry: TranscriptEntry) -> str:
    """A call's arguments have one line each, and a text among them keeps its line breaks."""
    given = entry["input"]
    if not isinstance(given, dict):
        return given or entry["text"]
    return "\n".join(f"{name}: {_plain(value)}" for name, value in given.items())


def _preview(entry: TranscriptEntry) -> str:
    given = entry["input"]
    text = " ".join(map(_plain, given.values())) if isinstance(given, dict) else _body(entry)
    return " ".join(text[: 4 * _PREVIEW].split())[:_PREVIEW]


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
