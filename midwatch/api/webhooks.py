"""Routes for webhooks. The one that outsiders call is outside /v1, as it takes no API key."""

from time import monotonic

from fastapi import APIRouter, FastAPI, Request
from starlette.concurrency import run_in_threadpool
from typing_extensions import TypedDict

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep, StrictBody
from midwatch.api.limits import body_limit
from midwatch.model.errors import RateLimited, Unauthenticated
from midwatch.model.rate_limit import RateLimiter
from midwatch.model.triggers.webhooks import (
    FAILURES_PER_SECOND,
    MAX_BODY,
    REQUESTS_PER_SECOND,
    Webhook,
    delivery_id,
)
from midwatch.service.context import Context
from midwatch.service.triggers import webhooks

router = APIRouter(prefix=TENANT, tags=["tasks"])


class WebhookRequest(StrictBody):
    rotate: bool = False


class Accepted(TypedDict):
    run: str


@router.post("/tasks/{task}/webhook")
def reveal_webhook(
    ctx: ContextDep, caller: CallerDep, tenant: str, task: str, body: WebhookRequest
) -> Webhook:
    """The task's webhook URL and secret. With `rotate`, the secret is replaced."""
    return webhooks.reveal(ctx, caller, tenant, task, rotate=body.rotate)


def install(app: FastAPI, ctx: Context) -> None:
    requests, failures = RateLimiter(REQUESTS_PER_SECOND), RateLimiter(FAILURES_PER_SECOND)

    @app.post(
        webhooks.PATH + "/{hook_id}",
        status_code=202,
        include_in_schema=False,
        openapi_extra=body_limit(MAX_BODY),
    )
    async def receive(request: Request, hook_id: str) -> Accepted:
        hook, headers = await run_in_threadpool(webhooks.find, ctx, hook_id), request.headers
        body = await request.body() if hook else b""
        if hook is None or not await run_in_threadpool(
            webhooks.is_authentic, ctx, hook, headers, body
        ):
            # Failures have a limit of their own, so that a stranger cannot lock the sender out.
            if not failures.allows(hook.id if hook else "", monotonic()):
                raise RateLimited("Too many requests came with a wrong secret; check yours.")
            raise Unauthenticated(
                "The URL, the secret or the signature is wrong; `midwatch webhook TASK` shows them."
            )
        if not requests.allows(hook.id, monotonic()):
            raise RateLimited(
                f"That is over {REQUESTS_PER_SECOND} requests a second; wait and send it again."
            )
        run = await run_in_threadpool(webhooks.start, ctx, hook, delivery_id(headers), body)
        return {"run": run}
