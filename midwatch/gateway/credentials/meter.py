"""Meters model calls, and enforces the task's budgets and the tier's spending limit."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import tzinfo
from decimal import Decimal

from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.call import MAX_DOCUMENT_SIZE, Call, MeteredCall
from midwatch.gateway.credentials.decoding import encodings
from midwatch.gateway.credentials.refusals import shared_key_misuse
from midwatch.gateway.credentials.transcript import TranscriptRecorder, Turn
from midwatch.gateway.credentials.vault import Spending, Vault, Warnings
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.model.errors import MidwatchError
from midwatch.model.llm import calls, hosted_tools, unmetered
from midwatch.model.llm.budgets import MAX_LIMITED_CALLS, LimitReached
from midwatch.model.llm.calls import Document, UsageReader
from midwatch.model.llm.prices import CallInfo, Prices, unmetered_tools
from midwatch.model.llm.providers import Dialect, Endpoint
from midwatch.model.units import format_size

_MAX_CALLS = 64
_MAX_REFERENCES = 5000
_MAX_UNMETERED_WARNINGS = 5
_ADMIT_POLL_SECONDS = 0.2

Forward = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class MeterConfig:
    """The task's and the operator's settings for model calls."""

    has_budget: bool
    refuses_unmetered: bool
    note_zone: tzinfo | None  # Set if the system note is added; the time zone of its date.
    prices: Prices


@dataclass(frozen=True)
class _Summary:
    """What is kept of a parsed request body while the call waits for the semaphore."""

    model: str = ""
    references: frozenset[str] = frozenset()
    item_ids: frozenset[str] = frozenset()  # To be dropped, unless they are the tenant's.
    unmetered_tools: tuple[str, ...] = ()
    rewrite: bool = False
    hides_usage: bool = False
    turn: Turn | None = None


class Meter:
    def __init__(
        self,
        vault: Vault,
        spending: Spending,
        config: MeterConfig,
        warnings: Warnings,
        background: Background,
    ) -> None:
        self.transcript: TranscriptRecorder | None = None
        self._vault, self._spending, self._config = vault, spending, config
        self._warnings, self._background = warnings, background
        self._semaphores = {
            True: asyncio.Semaphore(MAX_LIMITED_CALLS),
            False: asyncio.Semaphore(_MAX_CALLS),
        }
        self._parsing = asyncio.Lock()
        self._calls: set[Call] = set()
        self._unmetered: set[str] = set()

    def is_limited(self, budget: Decimal | None) -> bool:
        """Whether the task has a budget, or `restrict` has set this one."""
        return self._config.has_budget or budget is not None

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
        dialect = endpoint.dialect
        if shared and not unmetered.is_plain(request.sent_path):
            raise shared_key_misuse("has an unusual path")
        if dialect == Dialect.LOOKUP:
            return await self._look_up(request, endpoint, forward, shared)
        limited = shared or self.is_limited(budget)
        summary = await self._inspect(request, endpoint, shared, limited)
        if summary is None:
            return None
        if dialect == Dialect.FREE:
            async with self._semaphores[limited] if summary.rewrite else nullcontext():
                return await forward(await self._outgoing(request, endpoint, summary))
        call = Call(
            info=self._info(request, endpoint.subject or summary.model, limited),
            reader=UsageReader(dialect),
            shared=shared,
            request=request,
            forward=forward,
            charge=self._charge,
            claim=self._claim,
            parsing=self._parsing,
            hides_usage=summary.hides_usage,
            turn=summary.turn,
        )
        self._background.start(self._run_call(call, endpoint, summary))
        return await call.reply()

    async def begin(
        self, request: Request, endpoint: Endpoint, budget: Decimal | None
    ) -> tuple[MeteredCall, bytes]:
        """Admit a message on a WebSocket as a call, and return what to send. Call `end` later."""
        limited = self.is_limited(budget)
        summary = await self._inspect(request, endpoint, False, limited) or _Summary()
        info = self._info(request, summary.model, limited)
        call = MeteredCall(info=info, reader=UsageReader(endpoint.dialect), turn=summary.turn)
        try:
            await self._admit(call)
            outgoing = await self._outgoing(request, endpoint, summary)
        except BaseException:
            await self._release(call)
            raise
        return call, outgoing.body.whole or b""

    async def check(self, request: Request, endpoint: Endpoint, budget: Decimal | None) -> None:
        """Refuse any other message on a WebSocket if it is unreadable, or a limit is reached."""
        limited = self.is_limited(budget)
        await self._inspect(request, endpoint, False, limited)
        if limited and (reached := await asyncio.to_thread(self._spending.limit_reached)):
            raise Refusal(402, *reached)

    def unasked(self, host: str, dialect: Dialect, budget: Decimal | None) -> MeteredCall:
        """A call that a server began by itself on a WebSocket. Call `end` later."""
        info = CallInfo(host, "", 0, self._vault.now(), self.is_limited(budget))
        turn = self.transcript.unasked(dialect) if self.transcript else None
        return MeteredCall(info=info, reader=UsageReader(dialect), turn=turn)

    async def end(self, call: MeteredCall, *, billable: bool) -> None:
        try:
            if billable:
                await self._charge(call, call.reader.ended)
        finally:
            await self._release(call)

    async def pass_unmetered(self, route: str) -> None:
        """Refuse what may cost money and cannot be counted, or else report it before it is sent."""
        if self._config.refuses_unmetered:
            raise Refusal(
                403,
                "unmetered",
                f"Midwatch cannot meter {route}, and this task refuses what it cannot meter; "
                "use a metered route, such as chat completions, responses or messages.",
            )
        await self._report_unmetered(route)

    async def _pass_unmetered_tool(self, host: str, tool: str, shared: bool) -> None:
        what = f"the hosted tool {tool} at {host}"
        if shared or self._config.refuses_unmetered:
            who = "a shared key" if shared else "this task"
            raise Refusal(
                403,
                "unmetered_tool",
                f"Midwatch cannot meter {what}, and {who} refuses what it cannot meter; leave "
                "that tool out of the request.",
            )
        await self._report_unmetered(what)

    async def _report_unmetered(self, what: str) -> None:
        if what not in self._unmetered and len(self._unmetered) < _MAX_UNMETERED_WARNINGS:
            await asyncio.to_thread(self._spending.report_unmetered, what)
            self._unmetered.add(what)

    def _info(self, request: Request, model: str, limited: bool) -> CallInfo:
        size = request.body.length or 0
        return CallInfo(request.destination.host, model, size, self._vault.now(), limited)

    async def _inspect(
        self, request: Request, endpoint: Endpoint, shared: bool, limited: bool
    ) -> _Summary | None:
        """Parse and check the request. Return None if it is not a model call."""
        posted, body, host = request.method == "POST", request.body, request.destination.host
        readable = (
            posted and not encodings(request.headers) and (body.length or 0) <= MAX_DOCUMENT_SIZE
        )
        must_meter = posted and (limited or self._config.refuses_unmetered)
        if readable:
            await body.spool()  # Before the lock, so that a slow upload holds up no other.
        async with self._parsing:
            content = await body.read(MAX_DOCUMENT_SIZE) if readable else None
            summary = await asyncio.to_thread(
                self._summarize, request, content, endpoint, shared, must_meter
            )
            if isinstance(summary, Refusal):
                raise summary
            if summary is None:
                return None
            await self._check_owned(host, set(summary.references))
            for tool in summary.unmetered_tools:
                await self._pass_unmetered_tool(host, tool, shared)
            foreign = await self._not_owned(host, set(summary.item_ids))
            return replace(summary, references=frozenset(), item_ids=frozenset(foreign))

    def _summarize(
        self,
        request: Request,
        content: bytes | None,
        endpoint: Endpoint,
        shared: bool,
        must_meter: bool,
    ) -> _Summary | Refusal | None:
        """Return a refusal instead of raising it: a traceback would keep the document alive."""
        document, dialect = calls.parse(content), endpoint.dialect
        if not (shared or _is_model_call(endpoint, document)):
            return None
        if must_meter and (refusal := _unmeterable(request, dialect, document)):
            return refusal
        if not document:
            return _Summary()
        prepared = self._prepared(endpoint, document)
        named = document.get("version" if dialect == Dialect.PREDICTION else "model")
        tools = hosted_tools.with_fees(dialect, document)
        return _Summary(
            str(named or "")[:200],
            frozenset(calls.references(dialect, document) if shared else ()),
            frozenset(calls.item_ids(dialect, document) if shared else ()),
            tuple(unmetered_tools(request.destination.host, dialect, tools)),
            # Re-serialise, so that the provider cannot read a duplicate JSON key differently.
            rewrite=shared or prepared is not document,
            hides_usage=_asks_usage(prepared) and not _asks_usage(document),
            turn=self.transcript.begin(dialect, prepared) if self.transcript else None,
        )

    async def _outgoing(self, request: Request, endpoint: Endpoint, summary: _Summary) -> Request:
        def written(content: bytes | None) -> bytes:
            document = calls.without_item_ids(calls.parse(content) or {}, summary.item_ids)
            return json.dumps(self._prepared(endpoint, document)).encode()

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

    async def _run_call(self, call: Call, endpoint: Endpoint, summary: _Summary) -> None:
        self._calls.add(call)
        try:
            await self._admit(call)
            if not call.abandoned:
                call.request = await self._outgoing(call.request, endpoint, summary)
                call.info = replace(call.info, size=call.request.body.length or 0)
                await call.run()
        except Exception as error:
            call.fail(error)
        finally:
            self._calls.discard(call)
            call.fail(Refusal(503, "run_over", "The run is over; start a new one."))
            await self._release(call)

    async def _admit(self, call: MeteredCall) -> None:
        """Wait until the call may be sent, or is abandoned. Call `_release` whatever happens."""
        await self._semaphores[call.info.limited].acquire()
        call.has_slot = True
        while not call.abandoned:
            call.info = replace(call.info, time=self._vault.now())
            if not call.info.limited or await asyncio.to_thread(self._open, call):
                return
            await asyncio.sleep(_ADMIT_POLL_SECONDS)

    def _open(self, call: MeteredCall) -> bool:
        if not self._config.prices.can_price(call.reader.dialect, call.info):
            raise Refusal(
                402,
                "no_price",
                f"No price is known for the model {call.info.model!r}, so it cannot count "
                "toward a budget or a shared key's limit; the operator can set one in "
                "MIDWATCH_MODEL_PRICES.",
            )
        answer = self._spending.admit(call.info, shared=call.shared)
        if isinstance(answer, LimitReached):
            raise Refusal(402, *answer)
        call.number = answer
        return answer is not None

    async def _release(self, call: MeteredCall) -> None:
        if call.has_slot:
            call.has_slot = False
            self._semaphores[call.info.limited].release()
        if (number := call.number) is not None:
            with suppress(MidwatchError):  # On failure, the call is later listed as lost.
                await asyncio.to_thread(self._spending.withdraw, number)

    async def _charge(self, call: MeteredCall, complete: bool) -> None:
        def charge() -> tuple[str, ...]:
            prices, now = self._config.prices, self._vault.now()
            spend = prices.spend(call.info, call.reader, complete=complete, now=now)
            info = replace(call.info, model=call.reader.model or call.info.model)
            self._spending.charge(number, info, spend, shared=call.shared)
            if self.transcript and call.turn:
                self.transcript.end(call.turn, info.model, spend)
            return spend.warnings

        number, call.number = call.number, None  # If the charge fails, the call is listed as lost.
        await self._warnings.add(*await asyncio.to_thread(charge))

    async def _claim(self, call: Call) -> None:
        if call.shared and call.reader.ids:
            await asyncio.to_thread(self._vault.claim, call.info.host, call.reader.ids)

    async def _check_owned(self, host: str, ids: set[str]) -> None:
        if await self._not_owned(host, ids):
            raise shared_key_misuse("names a provider object that is not your tenant's")

    async def _not_owned(self, host: str, ids: set[str]) -> set[str]:
        if not ids or len(ids) > _MAX_REFERENCES or not all(one.isprintable() for one in ids):
            return ids
        return ids - await asyncio.to_thread(self._vault.claimed, host, ids)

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
    if endpoint.provider or endpoint.on_socket or endpoint.dialect == Dialect.CHAT:
        return True
    fields = (document or {}).keys()
    if endpoint.dialect == Dialect.PREDICTION:
        return "input" in fields
    if endpoint.dialect == Dialect.GEMINI:
        return "contents" in fields
    return "model" in fields or (endpoint.dialect == Dialect.COMPLETION and "prompt" in fields)


def _unmeterable(request: Request, dialect: Dialect, document: Document | None) -> Refusal | None:
    query = request.target.partition(b"?")[2].decode("latin-1")
    if document is None:
        why = (
            f"is not a JSON object of at most {format_size(MAX_DOCUMENT_SIZE)} and "
            f"{calls.MAX_NODES:,} values; send it as one"
        )
    elif document.get("background"):
        why = "would run in the background; leave out `background`"
    elif dialect == Dialect.GEMINI and unmetered.may_omit_usage(query, dict(request.headers)):
        why = "may get a reply without its usage; ask for the whole reply, as JSON"
    else:
        return None
    return Refusal(400, "unmeterable", f"This run's calls must be metered, but this one {why}.")


def _asks_usage(document: Document) -> bool:
    options = document.get("stream_options")
    return isinstance(options, dict) and options.get("include_usage") is True
