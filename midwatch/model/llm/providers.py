"""Model providers, as data. Adding one that speaks a known dialect is one line."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class Dialect(StrEnum):
    """How a route takes its prompt and reports what it used."""

    CHAT = "chat"
    COMPLETION = "completion"
    RESPONSES = "responses"
    EMBEDDINGS = "embeddings"
    IMAGES = "images"
    MESSAGES = "messages"
    GEMINI = "gemini"
    PREDICTION = "prediction"
    LOOKUP = "lookup"  # Polls or cancels the prediction whose id is in the path.
    FREE = "free"


class Route(NamedTuple):
    method: str
    path: str  # A regular expression for the end of the path.
    dialect: Dialect


class Provider(NamedTuple):
    host: str
    variable: str  # Where its SDK looks for the key.
    routes: tuple[Route, ...]  # Inference routes: the only ones that a shared key may use.
    always_reports_usage: bool = False  # So a stream need not ask for it.
    other_hosts: tuple[str, ...] = ()  # Names of the same API that the price list does not know.

    @property
    def hosts(self) -> tuple[str, ...]:
        return (self.host, *self.other_hosts)


_NAME = r"[\w.-]+"
_MODELS = Route("GET", r"^(?:/openai|/api)?/v1/models", Dialect.FREE)
OPENAI = (
    Route("POST", "/chat/completions", Dialect.CHAT),
    Route("POST", "/completions", Dialect.COMPLETION),
    Route("POST", "/responses(?:/compact)?", Dialect.RESPONSES),
    Route("POST", "/embeddings", Dialect.EMBEDDINGS),
    Route("POST", "/images/generations", Dialect.IMAGES),
    Route("POST", "/v1/moderations", Dialect.FREE),
    _MODELS,
)
ANTHROPIC = (
    Route("POST", "/v1/messages", Dialect.MESSAGES),
    Route("POST", "/v1/messages/count_tokens", Dialect.FREE),
    Route("POST", "/v1/chat/completions", Dialect.CHAT),
    _MODELS,
)
_GEMINI_MODEL = rf"/models/(?P<subject>{_NAME})"
GEMINI = (
    Route("POST", f"{_GEMINI_MODEL}:(?:stream)?generateContent", Dialect.GEMINI),
    Route("POST", f"{_GEMINI_MODEL}:countTokens", Dialect.FREE),
    Route("GET", rf"^/v1(?:beta)?/models(?:/{_NAME})?", Dialect.FREE),
)
REPLICATE = (
    Route(
        "POST", rf"^/v1(?:/models/(?P<subject>{_NAME}/{_NAME}))?/predictions", Dialect.PREDICTION
    ),
    Route("GET", rf"^/v1/predictions/(?P<subject>{_NAME})", Dialect.LOOKUP),
    Route("POST", rf"^/v1/predictions/(?P<subject>{_NAME})/cancel", Dialect.LOOKUP),
    Route("GET", rf"^/v1/models/{_NAME}/{_NAME}/versions/{_NAME}", Dialect.FREE),
)

PROVIDERS = (
    Provider("api.openai.com", "OPENAI_API_KEY", OPENAI),
    Provider("api.anthropic.com", "ANTHROPIC_API_KEY", ANTHROPIC),
    Provider("api.replicate.com", "REPLICATE_API_TOKEN", REPLICATE),
    Provider("generativelanguage.googleapis.com", "GEMINI_API_KEY", GEMINI + OPENAI + ANTHROPIC),
    Provider("api.deepseek.com", "DEEPSEEK_API_KEY", OPENAI),
    Provider("api.groq.com", "GROQ_API_KEY", OPENAI),
    Provider("api.mistral.ai", "MISTRAL_API_KEY", OPENAI, always_reports_usage=True),
    Provider("api.together.xyz", "TOGETHER_API_KEY", OPENAI, other_hosts=("api.together.ai",)),
    Provider("api.x.ai", "XAI_API_KEY", OPENAI),
    Provider("openrouter.ai", "OPENROUTER_API_KEY", OPENAI + ANTHROPIC),
)
_BY_HOST = {host: provider for provider in PROVIDERS for host in provider.hosts}
# More hosts that charge for models. They are metered as compatible servers are.
_MORE_HOSTS = re.compile(
    r"bedrock(?:-agent)?-runtime(?:-fips)?\.[\w-]+\.amazonaws\.com|bedrock-mantle\.[\w-]+\.api\.aws"
    r"|[\w*-]+\.(?:openai\.azure|services\.ai\.azure|api\.openai)\.com"
    r"|(?:(?:[\w-]+-)?aiplatform|claude)\.googleapis\.com|router\.huggingface\.co"
    r"|api\.(?:cerebras|cohere|fireworks|moonshot|novita|openrouter|perplexity|z)\.ai"
    r"|api\.(?:cohere|deepinfra|voyageai)\.com|api\.(?:elevenlabs|minimax)\.io"
)
# Any other host may be a compatible server.
_EVERY_ROUTE = tuple(dict.fromkeys(route for provider in PROVIDERS for route in provider.routes))


class Endpoint(NamedTuple):
    """A route as one request uses it."""

    dialect: Dialect
    provider: Provider | None
    subject: str  # The model or the prediction that the path names, if it names one.
    on_socket: bool = False


def provider_at(host: str) -> Provider | None:
    return _BY_HOST.get(host)


@lru_cache(maxsize=1024)
def charges_for_models(host: str) -> bool:
    return host in _BY_HOST or _MORE_HOSTS.fullmatch(host) is not None


def socket_endpoint_of(host: str, path: str) -> Endpoint | None:
    """The inference route of a WebSocket handshake. Only the Responses API has one."""
    ending = "/responses" if charges_for_models(host) else "/v1/responses"
    if re.sub("/+", "/", path).rstrip("/").lower().endswith(ending):
        return Endpoint(Dialect.RESPONSES, provider_at(host), "", on_socket=True)
    return None


def endpoint_of(host: str, method: str, path: str) -> Endpoint | None:
    """The inference route that a request matches, ignoring case and extra slashes."""
    if "//" in path:
        path = re.sub("/+", "/", path)
    provider = _BY_HOST.get(host)
    anything, routes = _patterns(provider and host, method)
    if anything.search(path):
        for pattern, dialect in routes:
            if match := pattern.search(path):
                return Endpoint(dialect, provider, match.groupdict().get("subject") or "")
    return None


@lru_cache(maxsize=128)
def _patterns(
    host: str | None, method: str
) -> tuple[re.Pattern[str], list[tuple[re.Pattern[str], Dialect]]]:
    """One pattern that rules out most requests at once, and one for each route."""
    routes = [r for r in (_BY_HOST[host].routes if host else _EVERY_ROUTE) if r.method == method]
    either = "|".join(route.path.replace("?P<subject>", "?:") for route in routes) or "(?!)"
    return _ending(either), [(_ending(route.path), route.dialect) for route in routes]


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern})/?\Z", re.IGNORECASE | re.ASCII)
