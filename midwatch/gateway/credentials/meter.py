"""Meters model calls, and enforces the run's budget and the tier's spending limit."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import tzinfo
from decimal import Decimal

from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.call import MAX_DOCUMENT_SIZE, Call
from midwatch.gateway.credentials.decoding import encodings
from midwatch.gateway.credentials.refusals import shared_key_misuse
from midwatch.gateway.credentials.vault import Vault, Warnings
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.model.llm import calls
from midwatch.model.llm.calls import Document, UsageReader
from midwatch.model.llm.prices import CallInfo, Prices
from midwatch.model.llm.providers import Dialect, Endpoint
from midwatch.model.units import format_money, format_size

# A call's cost is known only when it ends, so a run can overshoot a limit by at most this many
# calls. Further calls wait for the semaphore, and are then checked against the limit.
MAX_LIMITED_CALLS = 8
_MAX_CALLS = 64
_MAX_REFERENCES = 5000
_PLAIN_PATH = re.compile(r"(?:/[\w-][\w.-]*)+", re.ASCII)

Forward = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class MeterConfig:
    """The task's and the operator's settings for model calls."""

    budget: Decimal | None
    note_zone: tzinfo | None  # Set if the system note is added; the time zone of its date.
    prices: Prices


@dataclass(frozen=True)
class _Summary:
    """What is kept of a parsed request body while the call waits for the semaphore."""

    model: str = ""
    references: frozenset[str] = frozenset()
    rewrite: bool = False
    hides_usage: bool = False


class Meter:
    def __init__(
        self, vault: Vault, config: MeterConfig, warnings: Warnings, background: Background
    ) -> None:
        self._vault, self._config = vault, config
        self._warnings, self._background = warnings, background
        self._semaphores = {
            True: asyncio.Semaphore(MAX_LIMITED_CALLS),
            False: asyncio.Semaphore(_MAX_CALLS),
        }
        self._parsing = asyncio.Lock()
        self._calls: set[Call] = set()

    async def exchange(
        self,
        request: Request,
        endpoint: Endpoint,
        forward: Forward,
        *,
        shared: bool,
        budget: Decimal | None,
    ) -> Response | None:
        """Send and meter a model call. Return None, with nothing sent, if it is not one."""
        host, dialect = request.destination.host, endpoint.dialect
        if shared and not _PLAIN_PATH.fullmatch(
            request.target.partition(b"?")[0].decode("latin-1")
        ):
            raise shared_key_misuse("has an unusual path")
        if dialect == Dialect.LOOKUP:
            return await self._look_up(request, endpoint, forward, shared)
        limited = shared or budget is not None or self._config.budget is not None
        summary = await self._inspect(request, endpoint, shared, limited)
        if summary is None:
            return None
        if dialect == Dialect.FREE:
            async with self._semaphores[limited] if summary.rewrite else nullcontext():
                return await forward(await self._outgoing(request, endpoint, summary))
        model = endpoint.subject or summary.model
        info = CallInfo(host, model, request.body.length or 0, self._vault.now())
        call = Call(
            request,
            forward,
            info,
            UsageReader(dialect),
            shared,
            self._charge,
            self._claim,
            self._parsing,
            limited,
            summary.hides_usage,
        )
        self._background.start(self._run_call(call, endpoint, summary, budget))
        return await call.reply()

    async def _inspect(
        self, request: Request, endpoint: Endpoint, shared: bool, limited: bool
    ) -> _Summary | None:
        """Parse and check the request. Return None if it is not a model call."""
        posted, body = request.method == "POST", request.body
        readable = (
            posted and not encodings(request.headers) and (body.length or 0) <= MAX_DOCUMENT_SIZE
        )
        if readable:
            await body.spool()  # Before the lock, so that a slow upload holds up no other.
        async with self._parsing:
            content = await body.read(MAX_DOCUMENT_SIZE) if readable else None
            summary = await asyncio.to_thread(
                self._summarize, content, endpoint, shared, limited and posted
            )
            if isinstance(summary, Refusal):
                raise summary
            if summary is None:
                return None
            await self._check_owned(request.destination.host, set(summary.references))
            return replace(summary, references=frozenset())

    def _summarize(
        self, content: bytes | None, endpoint: Endpoint, shared: bool, must_meter: bool
    ) -> _Summary | Refusal | None:
        """Return a refusal instead of raising it: a traceback would keep the document alive."""
        document, dialect = calls.parse(content), endpoint.dialect
        if not (shared or _is_model_call(endpoint, document)):
            return None
        if must_meter and (refusal := _unmeterable(document)):
            return refusal
        if not document:
            return _Summary()
        prepared = self._prepared(endpoint, document)
        named = document.get("version" if dialect == Dialect.PREDICTION else "model")
        return _Summary(
            str(named or "")[:200],
            frozenset(calls.references(dialect, document) if shared else ()),
            # Re-serialise, so that the provider cannot read a duplicate JSON key differently.
            rewrite=shared or prepared is not document,
            hides_usage=_asks_usage(prepared) and not _asks_usage(document),
        )

    async def _outgoing(self, request: Request, endpoint: Endpoint, summary: _Summary) -> Request:
        def written(content: bytes | None) -> bytes:
            return json.dumps(self._prepared(endpoint, calls.parse(content) or {})).encode()

        if not summary.rewrite:
            return request
        async with self._parsing:
            content = await request.body.read(MAX_DOCUMENT_SIZE)
            return replace(request, body=Body(await asyncio.to_thread(written, content)))

    def _prepared(self, endpoint: Endpoint, document: Document) -> Document:
        if zone := self._config.note_zone:
            note = calls.system_note(self._vault.now().astimezone(zone).date())
            document = calls.with_note(endpoint.dialect, document, note)
        if endpoint.provider and endpoint.provider.always_reports_usage:
            return document
        return calls.with_usage(endpoint.dialect, document)

    async def _run_call(
        self, call: Call, endpoint: Endpoint, summary: _Summary, budget: Decimal | None
    ) -> None:
        self._calls.add(call)
        try:
            async with self._semaphores[call.limited]:
                if call.limited:
                    await asyncio.to_thread(self._check_limits, call, budget)
                if call.abandoned:
                    return
                call.request = await self._outgoing(call.request, endpoint, summary)
                size = call.request.body.length or 0
                call.info = replace(call.info, size=size, time=self._vault.now())
                await call.run()
        except Exception as error:
            call.fail(error)
        finally:
            self._calls.discard(call)
            call.fail(Refusal(503, "run_over", "The run is over; start a new one."))

    def _check_limits(self, call: Call, narrowed: Decimal | None) -> None:
        allowance = self._vault.allowance(shared=call.shared)
        budgets = [b for b in (self._config.budget, narrowed, allowance.budget) if b is not None]
        if budgets and allowance.spent >= min(budgets):
            raise Refusal(
                402,
                "budget",
                f"This run has spent ${format_money(allowance.spent)} on models, and its budget "
                f"is ${format_money(min(budgets))}; raise `budget` in the task for later runs.",
            )
        if allowance.shared_left is not None and allowance.shared_left <= 0:
            raise Refusal(
                402,
                "shared_spend",
                f"The tier's shared_spend_per_month is used up until {allowance.shared_resets} "
                "(UTC); set a key of your own with `midwatch secret set`.",
            )
        if not self._config.prices.knows(call.reader.dialect, call.info):
            raise Refusal(
                402,
                "no_price",
                f"No price is known for the model {call.info.model!r}, so it cannot count "
                "toward a budget or a shared key's limit; the operator can set one in "
                "MIDWATCH_MODEL_PRICES.",
            )

    async def _charge(self, call: Call, complete: bool) -> None:
        def charge() -> tuple[str, ...]:
            prices, now = self._config.prices, self._vault.now()
            spend = prices.spend(call.info, call.reader, complete=complete, now=now)
            self._vault.charge(spend, shared=call.shared)
            return spend.warnings

        await self._warnings.add(*await asyncio.to_thread(charge))

    async def _claim(self, call: Call) -> None:
        if call.shared and call.reader.ids:
            await asyncio.to_thread(self._vault.claim, call.info.host, call.reader.ids)

    async def _check_owned(self, host: str, ids: set[str]) -> None:
        if not ids:
            return
        valid = len(ids) <= _MAX_REFERENCES and all(one.isprintable() for one in ids)
        if not valid or ids - await asyncio.to_thread(self._vault.claimed, host, ids):
            raise shared_key_misuse("names a provider object that is not your tenant's")

    async def _look_up(
        self, request: Request, endpoint: Endpoint, forward: Forward, shared: bool
    ) -> Response | None:
        host, wanted = request.destination.host, endpoint.subject
        if shared:
            await self._check_owned(host, {wanted})
        for call in self._calls:
            if call.info.host == host and wanted in call.reader.ids:
                return await call.observe(await forward(request))
        return await forward(request) if shared else None


def _is_model_call(endpoint: Endpoint, document: Document | None) -> bool:
    """The path alone is not enough: any API may have one such as `/responses`."""
    if endpoint.provider or endpoint.dialect == Dialect.CHAT:
        return True
    fields = (document or {}).keys()
    if endpoint.dialect == Dialect.PREDICTION:
        return "input" in fields
    return "model" in fields or (endpoint.dialect == Dialect.COMPLETION and "prompt" in fields)


def _unmeterable(document: Document | None) -> Refusal | None:
    if document is None:
        why = (
            f"is not a JSON object of at most {format_size(MAX_DOCUMENT_SIZE)} and "
            f"{calls.MAX_NODES:,} values; send it as one"
        )
    elif document.get("background"):
        why = "would run in the background; leave out `background`"
    else:
        return None
    return Refusal(400, "unmeterable", f"A spending limit applies, but this call {why}.")


def _asks_usage(document: Document | None) -> bool:
    options = (document or {}).get("stream_options")
    return isinstance(options, dict) and options.get("include_usage") is True
