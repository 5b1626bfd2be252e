"""Holds calls to models to the run's budget and the tier's spend."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import tzinfo
from decimal import Decimal

from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.call import LARGEST_DOCUMENT, Call
from midwatch.gateway.credentials.decoding import encodings
from midwatch.gateway.credentials.refusals import beyond_shared
from midwatch.gateway.credentials.vault import Vault, Warnings
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.model.llm import calls
from midwatch.model.llm.calls import Document, UsageReader
from midwatch.model.llm.prices import Asked, Prices
from midwatch.model.llm.providers import Dialect, Endpoint
from midwatch.model.units import format_money, format_size

# A call's cost is known only at its end. So this many calls are the most by which a run can
# overshoot a limit; further ones wait their turn, and then meet the limit.
CALLS_UNDER_A_LIMIT = 8
_CALLS_AT_ONCE = 64
_MAX_REFERENCES = 5000
_PLAIN_PATH = re.compile(r"(?:/[\w-][\w.-]*)+", re.ASCII)

Forward = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Terms:
    """What the task and the operator say about calls to models."""

    budget: Decimal | None
    note_zone: tzinfo | None  # Set if prompts gain the note, whose date is this zone's.
    prices: Prices


@dataclass(frozen=True)
class _Gist:
    """All that is kept of a request's document while the call waits for its turn."""

    model: str = ""
    references: frozenset[str] = frozenset()
    rewrite: bool = False
    hides_usage: bool = False


class Meter:
    def __init__(
        self, vault: Vault, terms: Terms, warnings: Warnings, background: Background
    ) -> None:
        self._vault, self._terms = vault, terms
        self._warnings, self._background = warnings, background
        self._turns = {
            True: asyncio.Semaphore(CALLS_UNDER_A_LIMIT),
            False: asyncio.Semaphore(_CALLS_AT_ONCE),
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
        """None, with nothing sent, if only the path looks like a model's."""
        host, dialect = request.destination.host, endpoint.dialect
        if shared and not _PLAIN_PATH.fullmatch(
            request.target.partition(b"?")[0].decode("latin-1")
        ):
            raise beyond_shared("spells its path in an unusual way")
        if dialect == Dialect.LOOKUP:
            return await self._look_up(request, endpoint, forward, shared)
        limited = shared or budget is not None or self._terms.budget is not None
        gist = await self._study(request, endpoint, shared, limited)
        if gist is None:
            return None
        if dialect == Dialect.FREE:
            async with self._turns[limited] if gist.rewrite else nullcontext():
                return await forward(await self._outgoing(request, endpoint, gist))
        model = endpoint.subject or gist.model
        asked = Asked(host, model, request.body.length or 0, self._vault.now())
        call = Call(
            request,
            forward,
            asked,
            UsageReader(dialect),
            shared,
            self._settle,
            self._claim,
            self._parsing,
            limited,
            gist.hides_usage,
        )
        self._background.start(self._carry(call, endpoint, gist, budget))
        return await call.reply()

    async def _study(
        self, request: Request, endpoint: Endpoint, shared: bool, limited: bool
    ) -> _Gist | None:
        """None if it is no call to a model."""
        posted, body = request.method == "POST", request.body
        readable = (
            posted and not encodings(request.headers) and (body.length or 0) <= LARGEST_DOCUMENT
        )
        if readable:
            await body.spool()  # Before the lock, so that a slow upload holds up no other.
        async with self._parsing:
            content = await body.read(LARGEST_DOCUMENT) if readable else None
            gist = await asyncio.to_thread(
                self._gist, content, endpoint, shared, limited and posted
            )
            if isinstance(gist, Refusal):
                raise gist
            if gist is None:
                return None
            await self._check_own(request.destination.host, set(gist.references))
            return replace(gist, references=frozenset())

    def _gist(
        self, content: bytes | None, endpoint: Endpoint, shared: bool, must_meter: bool
    ) -> _Gist | Refusal | None:
        """A refusal is returned, as its traceback would keep the document alive."""
        document, dialect = calls.parse(content), endpoint.dialect
        if not (shared or _is_model_call(endpoint, document)):
            return None
        if must_meter and (refusal := _unmeterable(document)):
            return refusal
        if not document:
            return _Gist()
        prepared = self._prepared(endpoint, document)
        named = document.get("version" if dialect == Dialect.PREDICTION else "model")
        return _Gist(
            str(named or "")[:200],
            frozenset(calls.references(dialect, document) if shared else ()),
            # Written anew, a key that is given twice cannot mean one thing here and another there.
            rewrite=shared or prepared is not document,
            hides_usage=_asks_usage(prepared) and not _asks_usage(document),
        )

    async def _outgoing(self, request: Request, endpoint: Endpoint, gist: _Gist) -> Request:
        def written(content: bytes | None) -> bytes:
            return json.dumps(self._prepared(endpoint, calls.parse(content) or {})).encode()

        if not gist.rewrite:
            return request
        async with self._parsing:
            content = await request.body.read(LARGEST_DOCUMENT)
            return replace(request, body=Body(await asyncio.to_thread(written, content)))

    def _prepared(self, endpoint: Endpoint, document: Document) -> Document:
        if zone := self._terms.note_zone:
            note = calls.system_note(self._vault.now().astimezone(zone).date())
            document = calls.with_note(endpoint.dialect, document, note)
        if endpoint.provider and endpoint.provider.always_reports_usage:
            return document
        return calls.with_usage(endpoint.dialect, document)

    async def _carry(
        self, call: Call, endpoint: Endpoint, gist: _Gist, budget: Decimal | None
    ) -> None:
        self._calls.add(call)
        try:
            async with self._turns[call.limited]:
                if call.limited:
                    await asyncio.to_thread(self._check_limits, call, budget)
                if call.abandoned:
                    return
                call.request = await self._outgoing(call.request, endpoint, gist)
                size = call.request.body.length or 0
                call.asked = replace(call.asked, size=size, time=self._vault.now())
                await call.run()
        except Exception as error:
            call.fail(error)
        finally:
            self._calls.discard(call)
            call.fail(Refusal(503, "run_over", "The run is over; start a new one."))

    def _check_limits(self, call: Call, narrowed: Decimal | None) -> None:
        allowance = self._vault.allowance(shared=call.shared)
        budgets = [b for b in (self._terms.budget, narrowed, allowance.budget) if b is not None]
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
        if not self._terms.prices.knows(call.tally.dialect, call.asked):
            raise Refusal(
                402,
                "no_price",
                f"No price is known for the model {call.asked.model!r}, so it cannot be held to a "
                "budget or to a shared key's limit; the operator can set one in "
                "MIDWATCH_MODEL_PRICES.",
            )

    async def _settle(self, call: Call, complete: bool) -> None:
        def charge() -> tuple[str, ...]:
            prices, now = self._terms.prices, self._vault.now()
            spend = prices.spend(call.asked, call.tally, complete=complete, now=now)
            self._vault.charge(spend, shared=call.shared)
            return spend.warnings

        await self._warnings.add(*await asyncio.to_thread(charge))

    async def _claim(self, call: Call) -> None:
        if call.shared and call.tally.ids:
            await asyncio.to_thread(self._vault.claim, call.asked.host, call.tally.ids)

    async def _check_own(self, host: str, ids: set[str]) -> None:
        if not ids:
            return
        sound = len(ids) <= _MAX_REFERENCES and all(one.isprintable() for one in ids)
        if not sound or ids - await asyncio.to_thread(self._vault.claimed, host, ids):
            raise beyond_shared("names something stored at the provider that is not your tenant's")

    async def _look_up(
        self, request: Request, endpoint: Endpoint, forward: Forward, shared: bool
    ) -> Response | None:
        host, wanted = request.destination.host, endpoint.subject
        if shared:
            await self._check_own(host, {wanted})
        for call in self._calls:
            if call.asked.host == host and wanted in call.tally.ids:
                return await call.overhear(await forward(request))
        return await forward(request) if shared else None


def _is_model_call(endpoint: Endpoint, document: Document | None) -> bool:
    """Any API may have a path such as `/responses`."""
    if endpoint.provider or endpoint.dialect == Dialect.CHAT:
        return True
    fields = (document or {}).keys()
    if endpoint.dialect == Dialect.PREDICTION:
        return "input" in fields
    return "model" in fields or (endpoint.dialect == Dialect.COMPLETION and "prompt" in fields)


def _unmeterable(document: Document | None) -> Refusal | None:
    if document is None:
        why = (
            f"is not a JSON object of at most {format_size(LARGEST_DOCUMENT)} and "
            f"{calls.MAX_NODES:,} values; send it as one"
        )
    elif document.get("background"):
        why = "would run in the background; leave out `background`"
    else:
        return None
    return Refusal(400, "unmeterable", f"This call has a spending limit to keep, but {why}.")


def _asks_usage(document: Document | None) -> bool:
    options = (document or {}).get("stream_options")
    return isinstance(options, dict) and options.get("include_usage") is True
