"""What a call to a model cost: by the operator's rates, or else by the list in genai-prices.

That list takes a good part of a second to load, so it is imported where it is first needed.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from midwatch.model.llm.calls import BYTES_PER_TOKEN, UsageReader
from midwatch.model.llm.price_overrides import ModelRate
from midwatch.model.llm.providers import Dialect

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, Usage

# Replicate's replies name neither the hardware nor a price.
ASSUMED_RATE = ModelRate(second=Decimal("0.0015"))

# More than any call uses. A server that a job controls must not overflow the run's counters.
_MAX_TOKENS, _MAX_SECONDS, _MAX_DOLLARS = 10**9, 10**6, Decimal(1000)
_EXTRACTORS = {
    Dialect.CHAT: ("openai", "chat"),
    Dialect.COMPLETION: ("openai", "chat"),
    Dialect.RESPONSES: ("openai", "responses"),
    Dialect.EMBEDDINGS: ("openai", "embeddings"),
    Dialect.IMAGES: ("openai", "images"),
    Dialect.MESSAGES: ("anthropic", "default"),
}


@dataclass(frozen=True)
class Spend:
    input_tokens: int
    output_tokens: int
    cost: Decimal
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class CallInfo:
    """What is known of a call from its request."""

    host: str
    model: str
    size: int
    time: datetime


@dataclass(frozen=True)
class Prices:
    rates: Mapping[str, ModelRate]  # By a model's name, in which * stands for anything.

    def knows(self, dialect: Dialect, info: CallInfo) -> bool:
        if dialect == Dialect.PREDICTION:
            return True
        return bool(self._rate(info.model) or _listed(info.host, info.model))

    def spend(self, info: CallInfo, reader: UsageReader, *, complete: bool, now: datetime) -> Spend:
        """`complete` means that the whole reply was read, so its token counts are final."""
        if reader.dialect == Dialect.PREDICTION:
            return self._prediction(info, reader, now)
        usage, warnings = _usage(info, reader, complete)
        tokens = [min(int(n), _MAX_TOKENS) for n in (usage.input_tokens, usage.output_tokens)]
        if rate := self._rate(info.model) or self._rate(reader.model):
            cost = rate.cost(tokens[0], tokens[1], Decimal())
        elif listed := _listed(info.host, reader.model) or _listed(info.host, info.model):
            cost = _list_price(*listed, usage, info, reader)
        else:
            cost = Decimal()
            warnings += (
                f"No price is known for the model {info.model or reader.model!r}, so its tokens "
                "count but cost nothing; the operator can set one in MIDWATCH_MODEL_PRICES.",
            )
        return Spend(tokens[0], tokens[1], min(cost, _MAX_DOLLARS), warnings)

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
                f"${ASSUMED_RATE.second} a second; the operator can set one in "
                "MIDWATCH_MODEL_PRICES.",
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


def _usage(info: CallInfo, reader: UsageReader, complete: bool) -> tuple["Usage", tuple[str, ...]]:
    from genai_prices import Usage

    provider, flavor = _EXTRACTORS[reader.dialect]
    sent = -(-info.size // BYTES_PER_TOKEN)
    generated = -(-reader.text_bytes // BYTES_PER_TOKEN)
    with suppress(ValueError, TypeError, OverflowError):
        _, usage = _providers()[provider].extract_usage({"usage": reader.usage}, api_flavor=flavor)
        if complete:
            return usage, ()
        sent, generated = int(usage.input_tokens), max(int(usage.output_tokens), generated)
    warning = f"{info.host} did not report a call's full usage, so its tokens are an estimate."
    return Usage(input_tokens=sent, output_tokens=generated), (warning,)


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
        return price(Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens))


def _listed(host: str, model: str) -> "tuple[Provider, ModelInfo] | None":
    """A host that is not on the list may be a proxy for one of the two big providers."""
    providers = _providers()
    serving = [p for p in providers.values() if re.match(p.api_pattern, f"https://{host}/")]
    for provider in serving or (providers["openai"], providers["anthropic"]):
        if model and (found := provider.find_model(model, all_providers=[*providers.values()])):
            return provider, found
    return None


def _providers() -> "dict[str, Provider]":
    from genai_prices.data_snapshot import get_snapshot

    return {provider.id: provider for provider in get_snapshot().providers}


def _amount(value: object, limit: int) -> Decimal:
    return (
        Decimal(str(min(value, limit)))
        if isinstance(value, int | float) and value > 0
        else Decimal()
    )
