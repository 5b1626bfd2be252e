"""What a call to a model cost: by the operator's rates, or else by the list in genai-prices.

That list takes a good part of a second to load, so it is imported where it is first needed.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from midwatch.model.llm.calls import BYTES_PER_TOKEN, Document, UsageReader, as_object, objects
from midwatch.model.llm.price_overrides import ModelRate
from midwatch.model.llm.providers import Dialect, provider_at

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, Usage

# Replicate's replies name neither the hardware nor a price.
ASSUMED_RATE = ModelRate(second=Decimal("0.0015"))

# More than any call uses. A server that a job controls must not overflow the run's counters.
_MAX_TOKENS, _MAX_SECONDS, _MAX_DOLLARS = 10**9, 10**6, Decimal(1000)
# For each dialect: the API flavor to ask the host's provider for, then the provider and the flavor
# to fall back on.
_EXTRACTORS = {
    Dialect.CHAT: ("chat", "openai", "chat"),
    Dialect.COMPLETION: ("chat", "openai", "chat"),
    Dialect.RESPONSES: ("responses", "openai", "responses"),
    Dialect.EMBEDDINGS: ("embeddings", "openai", "embeddings"),
    Dialect.IMAGES: ("images", "openai", "images"),
    Dialect.MESSAGES: ("anthropic", "anthropic", "default"),
    Dialect.GEMINI: ("gemini", "google", "default"),
}
_MAX_ITERATIONS = 1000
# Anthropic's top-level token counts include only the iterations of these types.
_OWN_ITERATIONS = ("message", "fallback_message")
_FEE_UNITS = {"web_search": "web_searches", "file_search": "storage_searches"}
_STATES_ITS_COST = "openrouter.ai"
_SET_A_PRICE = "the operator can set one in MIDWATCH_MODEL_PRICES."


@dataclass(frozen=True)
class Spend:
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = Decimal()
    warnings: tuple[str, ...] = ()  # Each says why this is an estimate.

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(
            min(self.input_tokens + other.input_tokens, _MAX_TOKENS),
            min(self.output_tokens + other.output_tokens, _MAX_TOKENS),
            min(self.cost + other.cost, _MAX_DOLLARS),
            tuple(dict.fromkeys(self.warnings + other.warnings)),
        )


@dataclass(frozen=True)
class CallInfo:
    """What is known of a call from its request."""

    host: str
    model: str
    size: int
    time: datetime
    limited: bool = False  # A budget or a shared key's spending limit applies.


class _Part(NamedTuple):
    """What one model used within a call."""

    usage: "Usage"
    model: str = ""  # If it is not the call's.


@dataclass(frozen=True)
class Prices:
    rates: Mapping[str, ModelRate]  # By a model's name, in which * stands for anything.

    def can_price(self, dialect: Dialect, info: CallInfo) -> bool:
        if dialect == Dialect.PREDICTION or self._rate(info.model):
            return True
        return bool(_listed(info.host, info.model) or _dearest(info.host, dialect))

    def spend(self, info: CallInfo, reader: UsageReader, *, complete: bool, now: datetime) -> Spend:
        """`complete` means that the whole reply was read, so its token counts are final."""
        if reader.dialect == Dialect.PREDICTION:
            return self._prediction(info, reader, now)

        def total(parts: list[_Part]) -> Spend:
            return sum((self._priced(part, info, reader) for part in parts), Spend())

        usage, warnings = _usage(info, reader, complete)
        own, extra = _iterations(info, reader)
        spend = max(total([_Part(usage)]), total(own), key=lambda s: (s.cost, s.input_tokens))
        spend += total(extra)
        stated = _stated_cost(info, reader)
        if stated is not None and not (self._rate(info.model) or self._rate(reader.model)):
            return Spend(spend.input_tokens, spend.output_tokens, stated)
        return sum(_fees(info, reader), Spend(warnings=warnings) + spend)

    def _priced(self, part: _Part, info: CallInfo, reader: UsageReader) -> Spend:
        usage, names = part.usage, [part.model] if part.model else [info.model, reader.model]
        sent, generated = (
            min(int(usage.reported_value(f"{side}_tokens")), _MAX_TOKENS)
            for side in ("input", "output")
        )
        if rate := next(filter(None, map(self._rate, names)), None):
            return Spend(sent, generated, rate.cost(sent, generated, Decimal()))
        if listed := next(filter(None, (_listed(info.host, name) for name in names[::-1])), None):
            return Spend(sent, generated, _list_price(*listed, usage, info, reader))
        unknown = f"No price is known for the model {names[0] or names[-1]!r}"
        if info.limited and (dearest := _dearest(info.host, reader.dialect)):
            cost = max(_list_price(*listed, usage, info, reader) for listed in dearest)
            outcome = f"it counts at the highest rate that is known for {info.host}"
            return Spend(sent, generated, cost, (f"{unknown}, so {outcome}; {_SET_A_PRICE}",))
        warning = f"{unknown}, so its tokens count but cost nothing; {_SET_A_PRICE}"
        return Spend(sent, generated, Decimal(), (warning,))

    def _prediction(self, info: CallInfo, reader: UsageReader, now: datetime) -> Spend:
        warnings: tuple[str, ...] = ()
        seconds = _amount(reader.usage.get("predict_time"), _MAX_SECONDS)
        if not reader.ended:
            seconds = Decimal(f"{(now - info.time).total_seconds():.3f}")
            warnings += ("A prediction was not seen to end, so it counts for the time it had run.",)
        rate = self._rate(reader.model) or self._rate(info.model)
        if rate is None:
            warnings += (
                f"No price is known for {reader.model or info.model!r}, so it counts at "
                f"${ASSUMED_RATE.second} a second; {_SET_A_PRICE}",
            )
        sent, generated = (
            int(_amount(reader.usage.get(f"{side}_token_count"), _MAX_TOKENS))
            for side in ("input", "output")
        )
        cost = (rate or ASSUMED_RATE).cost(sent, generated, seconds)
        return Spend(sent, generated, min(cost, _MAX_DOLLARS), warnings)

    def _rate(self, model: str) -> ModelRate | None:
        fitting = [pattern for pattern in self.rates if fnmatchcase(model, pattern)]
        return self.rates[max(fitting, key=len)] if fitting else None


def unmetered_tools(host: str, dialect: Dialect, tools: Iterable[str]) -> list[str]:
    """Those of a request's hosted tools whose fee cannot be counted."""
    if host == _STATES_ITS_COST:
        return []
    is_counted = dialect != Dialect.CHAT  # Its replies do not say which tools ran.
    return sorted(tool for tool in tools if not (is_counted and _highest_fee(host, tool)))


def _usage(info: CallInfo, reader: UsageReader, complete: bool) -> tuple["Usage", tuple[str, ...]]:
    from genai_prices import Usage

    usage = _extracted(info.host, reader.dialect, reader.usage)
    if usage is not None and complete:
        return usage, ()
    if usage is None:
        usage = Usage(input_tokens=-(-info.size // BYTES_PER_TOKEN))
    generated = -(-reader.text_bytes // BYTES_PER_TOKEN)
    usage.output_tokens = max(usage.reported_value("output_tokens"), generated)
    warning = f"{info.host} did not report a call's full usage, so its tokens are an estimate."
    return usage, (warning,)


def _extracted(host: str, dialect: Dialect, reported: Document) -> "Usage | None":
    flavor, default_provider, default_flavor = _EXTRACTORS[dialect]
    if dialect == Dialect.MESSAGES:  # Its searches are priced by `_fees`.
        reported = {key: value for key, value in reported.items() if key != "server_tool_use"}
    extractors = [(provider, flavor) for provider in _serving(host)]
    for provider, name in [*extractors, (_providers()[default_provider], default_flavor)]:
        with suppress(ValueError, TypeError, OverflowError):
            reply = {"usage": reported, "usageMetadata": reported}
            return provider.extract_usage(reply, api_flavor=name)[1]
    return None


def _iterations(info: CallInfo, reader: UsageReader) -> tuple[list[_Part], list[_Part]]:
    """Anthropic's `usage.iterations`: those of the answer, and others such as a compaction."""
    listed = objects(reader.usage.get("iterations")) if reader.dialect == Dialect.MESSAGES else []
    own: list[_Part] = []
    extra: list[_Part] = []
    for reported in listed[:_MAX_ITERATIONS]:
        parts = own if reported.get("type") in _OWN_ITERATIONS else extra
        if (usage := _extracted(info.host, reader.dialect, reported)) is not None:
            model = str(reported.get("model") or "")[:200]
            parts.append(_Part(usage, "" if model in (info.model, reader.model) else model))
    return own, extra


def _fees(info: CallInfo, reader: UsageReader) -> Iterator[Spend]:
    """For each tool that the provider ran: its fee, or a warning that none is known."""
    for tool, count in reader.hosted_tools.items():
        listed = _listed(info.host, reader.model) or _listed(info.host, info.model)
        if fee := (listed and _fee(*listed, tool)) or _highest_fee(info.host, tool):
            yield Spend(cost=fee * count)
        else:
            why = f"{info.host} ran its own tool {tool}, whose fee is not known, so is not counted."
            yield Spend(warnings=(why,))


def _fee(provider: "Provider", model: "ModelInfo", tool: str) -> Decimal:
    """The fee for one use of a hosted tool, or zero if the price list has none."""
    from genai_prices import Usage

    unit = _FEE_UNITS.get(tool)
    return model.calc_price(Usage(**{unit: 1}), provider).total_price if unit else Decimal()


@lru_cache(maxsize=256)
def _highest_fee(host: str, tool: str) -> Decimal:
    """The fallback for a model that the price list lacks, or lists without this tool's fee."""
    providers = _candidates(host) if tool in _FEE_UNITS else []
    return max((_fee(p, model, tool) for p in providers for model in p.models), default=Decimal())


def _stated_cost(info: CallInfo, reader: UsageReader) -> Decimal | None:
    """What OpenRouter says that it charged, plus what the provider did for a key of your own."""
    usage = reader.usage
    if info.host != _STATES_ITS_COST or not isinstance(usage.get("cost"), int | float):
        return None
    details = as_object(usage.get("cost_details")) if usage.get("is_byok") else {}
    costs = (usage["cost"], details.get("upstream_inference_cost"))
    return sum((_amount(cost, int(_MAX_DOLLARS)) for cost in costs), Decimal())


def _list_price(
    provider: "Provider", model: "ModelInfo", usage: "Usage", info: CallInfo, reader: UsageReader
) -> Decimal:
    from genai_prices import Usage

    context = {key: value for key, value in reader.usage.items() if isinstance(value, str)}
    if reader.service_tier:
        context["service_tier"] = reader.service_tier

    def price(counts: Usage) -> Decimal:
        return model.calc_price(
            counts, provider, genai_request_timestamp=info.time, price_context=context
        ).total_price

    try:
        return price(usage)
    except ValueError:  # The details contradict the totals, as with more cached tokens than sent.
        totals = {key: usage.reported_value(key) for key in ("input_tokens", "output_tokens")}
        return price(Usage(**totals))


@lru_cache(maxsize=256)
def _listed(host: str, model: str) -> "tuple[Provider, ModelInfo] | None":
    for provider in _candidates(host):
        if model and (found := provider.find_model(model, all_providers=[*_providers().values()])):
            return provider, found
    return None


def _candidates(host: str) -> "list[Provider]":
    """A host that is not on the list may be a proxy for one of the big providers."""
    return _serving(host) or [_providers()[name] for name in ("openai", "anthropic", "google")]


def _dearest(host: str, dialect: Dialect) -> "list[tuple[Provider, ModelInfo]]":
    """The host's most expensive models, whose rates are used for one that is not yet listed."""
    if dialect == Dialect.IMAGES or not (serving := _serving(host)):
        return []  # An image model may be priced by the image, and report no tokens.
    return _dearest_of(serving[0].id)


@cache
def _dearest_of(provider_id: str) -> "list[tuple[Provider, ModelInfo]]":
    """The provider's model with the highest input rate, and that with the highest output rate."""
    from genai_prices import Usage

    providers = _providers()
    offered = [
        (providers[name], model)
        for name in (provider_id, *(providers[provider_id].fallback_model_providers or ()))
        for model in providers[name].models
    ]

    def by_price_of(usage: Usage) -> "tuple[Provider, ModelInfo]":
        return max(offered, key=lambda pair: pair[1].calc_price(usage, pair[0]).total_price)

    return [by_price_of(Usage(input_tokens=10**6)), by_price_of(Usage(output_tokens=10**6))]


@lru_cache(maxsize=256)
def _serving(host: str) -> "list[Provider]":
    url = f"https://{known.host if (known := provider_at(host)) else host}/"
    return [provider for provider in _providers().values() if re.match(provider.api_pattern, url)]


@cache
def _providers() -> "dict[str, Provider]":
    from genai_prices.data_snapshot import get_snapshot

    return {provider.id: provider for provider in get_snapshot().providers}


def _amount(value: object, limit: int) -> Decimal:
    if isinstance(value, int | float) and value > 0:
        return Decimal(str(min(value, limit)))
    return Decimal()
