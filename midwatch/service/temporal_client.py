"""Lets synchronous use cases call Temporal's asynchronous client."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from midwatch.model.errors import Unavailable
from midwatch.model.runs.temporal_names import TASK_ATTRIBUTE, TENANT_ATTRIBUTE
from midwatch.service.temporal_codec import converter
from midwatch.settings import Settings
from midwatch.storage.keyring import Keyring

T = TypeVar("T")

_OUTAGES = {RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED}
_REFUSALS = {
    RPCStatusCode.UNAUTHENTICATED: (
        "does not accept the credentials; check MIDWATCH_TEMPORAL_API_KEY, which may have expired, "
        "or the client certificate"
    ),
    RPCStatusCode.PERMISSION_DENIED: (
        "denies access to the namespace {namespace}; check MIDWATCH_TEMPORAL_NAMESPACE, and that "
        "the API key or certificate is current and may write there"
    ),
    RPCStatusCode.RESOURCE_EXHAUSTED: (
        "is limiting the rate of requests; wait, or have the limits of the namespace {namespace} "
        "raised"
    ),
}


class Temporal:
    """Connects at first use, so that what needs no Temporal works while it is down."""

    def __init__(self, settings: Settings, keyring: Keyring) -> None:
        self._settings, self._keyring = settings, keyring
        self._lock = threading.Lock()
        self._exits = ExitStack()
        self._portal: BlockingPortal | None = None
        self._client: Client | None = None
        # Setting a search attribute that Temporal lacks would stall the workflow.
        self.can_tag_pipelines = False

    def call(self, request: Callable[[Client], Awaitable[T]], timeout: float = 20) -> T:
        with self._lock:
            if self._portal is None:
                self._portal = self._exits.enter_context(start_blocking_portal(name="temporal"))
            portal = self._portal
        return portal.call(self._call, request, timeout)

    def check(self, timeout: float) -> None:
        """Raise unless the namespace answers.

        This does not use gRPC's health check, which Temporal Cloud denies to a namespace's key.
        """
        request = DescribeNamespaceRequest(namespace=self._settings.temporal_namespace)
        try:
            self.call(lambda client: client.workflow_service.describe_namespace(request), timeout)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise Unavailable(
                f"Temporal at {self._settings.temporal_address} has no namespace "
                f"{request.namespace}; create it, or correct MIDWATCH_TEMPORAL_NAMESPACE."
            ) from error

    def close(self) -> None:
        with self._lock:
            self._exits.close()
            self._portal = None

    async def _call(self, request: Callable[[Client], Awaitable[T]], timeout: float) -> T:
        try:
            with anyio.fail_after(timeout):
                self._client = self._client or await connect(self._settings, self._keyring)
                return await request(self._client)
        except TimeoutError as error:
            raise _unavailable(self._settings) from error
        except RPCError as error:
            if error.status in _OUTAGES or error.status in _REFUSALS:
                raise _unavailable(self._settings, error.status) from error
            raise


async def connect(settings: Settings, keyring: Keyring) -> Client:
    key = settings.temporal_api_key
    try:
        return await Client.connect(
            settings.temporal_address,
            namespace=settings.temporal_namespace,
            api_key=key.get_secret_value() if key else None,
            tls=_tls(settings),
            data_converter=converter(keyring, sealing=settings.temporal_encrypt),
        )
    except RuntimeError as error:
        # Connecting makes a first call, and the SDK gives that call's status only as text.
        named = (s for s in _REFUSALS if f"code: {s.name.title().replace('_', '')}" in str(error))
        raise _unavailable(settings, next(named, None)) from error


def search_attributes(tenant: str, task: str) -> TypedSearchAttributes:
    names = {TENANT_ATTRIBUTE: tenant, TASK_ATTRIBUTE: task}
    keyword = SearchAttributeKey.for_keyword
    return TypedSearchAttributes([SearchAttributePair(keyword(k), v) for k, v in names.items()])


def _unavailable(settings: Settings, status: RPCStatusCode | None = None) -> Unavailable:
    if status and (refusal := _REFUSALS.get(status)):
        cause = refusal.format(namespace=settings.temporal_namespace)
        return Unavailable(f"Temporal at {settings.temporal_address} {cause}.")
    return Unavailable(
        f"Temporal does not answer at {settings.temporal_address}; "
        "run `midwatch doctor` to find the cause."
    )


def _tls(settings: Settings) -> TLSConfig | bool:
    def read(path: Path | None) -> bytes | None:
        return path.read_bytes() if path else None

    # An API key implies TLS, so that a mistake in the settings cannot send it in the clear.
    implied = settings.temporal_api_key or settings.temporal_ca_file or settings.temporal_cert_file
    if not (settings.temporal_tls or implied):
        return False
    return TLSConfig(
        server_root_ca_cert=read(settings.temporal_ca_file),
        client_cert=read(settings.temporal_cert_file),
        client_private_key=read(settings.temporal_key_file),
    )
