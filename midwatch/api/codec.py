"""Temporal's remote codec protocol, so that an operator can read encrypted histories in its UI."""

from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from google.protobuf import json_format
from starlette.concurrency import run_in_threadpool
from temporalio.api.common.v1 import Payloads

from midwatch.api import errors
from midwatch.api.limits import body_limit
from midwatch.console.request_context import Browser
from midwatch.model.access import Right
from midwatch.model.errors import Damaged, Invalid
from midwatch.model.units import MiB
from midwatch.service.context import Context
from midwatch.service.temporal_codec import SealingCodec
from midwatch.service.tenants import api_keys, sessions


def install(app: FastAPI, ctx: Context) -> None:
    """Mount the codec as a separate app, since no other route allows cross-origin requests."""
    inner = FastAPI(openapi_url=None)
    codec = SealingCodec(ctx.keyring, sealing=ctx.settings.temporal_encrypt)
    inner.state = app.state
    errors.install(inner)
    inner.add_middleware(
        CORSMiddleware,
        allow_origins=[url.rstrip("/")] if (url := ctx.settings.temporal_ui_url) else [],
        allow_methods=["POST"],
        allow_headers=["Authorization", "X-Namespace"],
        allow_credentials=True,
    )

    @inner.post("/{direction}", openapi_extra=body_limit(8 * MiB))
    async def convert(request: Request, direction: Literal["encode", "decode"]) -> Response:
        await run_in_threadpool(_require_operator, ctx, request)
        try:
            given = json_format.Parse(await request.body(), Payloads()).payloads
            result = await (codec.encode if direction == "encode" else codec.decode)(given)
        except (json_format.ParseError, UnicodeDecodeError, Damaged):
            raise Invalid("These are not this installation's payloads; check the URL.") from None
        body = json_format.MessageToJson(Payloads(payloads=result))
        return Response(body, media_type="application/json")

    app.mount("/codec", inner)


def _require_operator(ctx: Context, request: Request) -> None:
    # Temporal's UI sends a key only if its own sign-in is set up, but it can always send cookies.
    if key := request.headers.get("Authorization", "").partition(" ")[2]:
        caller = api_keys.authenticate(ctx, key)
    else:
        caller = sessions.caller_of(ctx, Browser(request).token)
    caller.require(Right.OPERATE)
