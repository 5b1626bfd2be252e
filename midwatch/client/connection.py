"""HTTP to the API. Its errors come back as the exceptions that the server raised."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from midwatch.model import errors
from midwatch.model.errors import Invalid, MidwatchError, Unavailable

if TYPE_CHECKING:
    import httpx

_ERRORS = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, MidwatchError)
}
_MAX_RATE_LIMIT_RETRIES = 30


def segment(name: str) -> str:
    """Quote a name as one segment of a URL's path."""
    if name in ("", ".", ".."):
        raise Invalid(f"{name!r} is not a name or an id; give one.")
    return quote(name, safe="", errors="replace")


class Connection:
    def __init__(self, url: str, key: str, tenant: str) -> None:
        import httpx

        if not url.startswith(("http://", "https://")):
            raise Invalid(f"{url!r} is not a server's URL; write it like https://midwatch.example.")
        if not (key.isascii() and key.isprintable()):
            raise Invalid("The API key holds characters that no key has; copy it again.")
        self.url, self.tenant = url, tenant
        self.has_answered = False
        self._headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(
            timeout=httpx.Timeout(600, connect=10),
            # Loading the CA bundle is slow, and plain HTTP has no use for it.
            verify=url.startswith("https://"),
            trust_env=not url.startswith(("http://127.", "http://localhost", "http://[::1]")),
        )

    def path(self, *segments: str) -> str:
        """The URL path of one of the tenant's resources."""
        return "/v1/tenants/" + "/".join(segment(name) for name in (self.tenant, *segments))

    def call(self, method: str, path: str, **options: Any) -> Any:
        """The JSON of the reply. Options are httpx's; a parameter that is None is left out."""
        with self.stream(method, path, **options) as response:
            try:
                return response.json() if response.read() else None
            except ValueError:
                raise Unavailable(f"{self.url} is not a Midwatch server; check the URL.") from None

    def pages(self, path: str, /, **params: Any) -> Iterator[Any]:
        """Every item of a paged list, fetched as it is needed."""
        while True:
            page = self.call("GET", path, params=params)
            yield from page["items"]
            if page["next"] is None:
                return
            params = {**params, "after": page["next"]}

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> "Iterator[httpx.Response]":
        import httpx

        try:
            with closing(self._send(method, path, options)) as response:
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                self.has_answered = True
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise Unavailable(
                f"Midwatch does not answer at {self.url} ({str(error) or type(error).__name__}); "
                "start it with `midwatch up`, or check the URL."
            ) from error

    def _send(self, method: str, path: str, options: dict[str, Any]) -> "httpx.Response":
        params = {k: v for k, v in (options.pop("params", None) or {}).items() if v is not None}
        headers = self._headers | options.pop("headers", {})
        try:
            request = self.http.build_request(
                method, self.url + path, params=params, headers=headers, **options
            )
        except UnicodeEncodeError:
            raise Invalid("An argument is not valid UTF-8; check the terminal's locale.") from None
        retryable = isinstance(options.get("content", b""), bytes)
        for _ in range(_MAX_RATE_LIMIT_RETRIES if retryable else 0):
            response = self.http.send(request, stream=True)
            if response.status_code != 429:
                return response
            response.close()
            time.sleep(1)
        return self.http.send(request, stream=True)

    def _error(self, response: "httpx.Response") -> MidwatchError:
        try:
            problem = response.json()["error"]
            return _ERRORS.get(problem["code"], MidwatchError)(problem["message"])
        except (ValueError, KeyError, TypeError):
            return Unavailable(
                f"{self.url} answered {response.status_code}, and not as Midwatch does; "
                "check the URL and any proxy in front of it."
            )


class Namespace:
    """One group of the client's calls, such as `client.runs`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _call(self, method: str, *segments: str, **options: Any) -> Any:
        """Call a route under the tenant's path."""
        return self._connection.call(method, self._connection.path(*segments), **options)

    def _pages(self, *segments: str, **params: Any) -> Iterator[Any]:
        """Every item of a paged list under the tenant's path."""
        return self._connection.pages(self._connection.path(*segments), **params)
