"""The input and output of the sender process."""

import msgspec

from midwatch.model.network.addresses import Endpoint

SEND_TIMEOUT_SECONDS = 30  # For a whole delivery, however slowly the service responds.


class Attachment(msgspec.Struct, frozen=True):
    name: str
    content: bytes
    link: str  # Sent in its place to a service that does not take it.


class Message(msgspec.Struct, frozen=True):
    kind: str
    title: str
    body: str
    footer: str = ""  # Stays whole if the body has to be cut to the service's limit.
    attachments: tuple[Attachment, ...] = ()


class Envelope(msgspec.Struct, frozen=True):
    url: str
    mapped: list[tuple[Endpoint, Endpoint]]  # The operator's mapped hosts, for this tenant.
    message: Message | None  # With none, the URL is only checked.


class SendResult(msgspec.Struct, frozen=True):
    service: str = ""
    error: str | None = None  # Our own phrase, as Apprise's message may quote the URL.
    attached: bool = False
