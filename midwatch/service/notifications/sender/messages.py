"""What goes to the courier's process, and what comes back."""

import msgspec

from midwatch.model.network.addresses import Endpoint

PATIENCE = 30  # Seconds for one delivery, however slowly the other side drips its answer.


class Message(msgspec.Struct, frozen=True):
    kind: str
    title: str
    body: str


class Envelope(msgspec.Struct, frozen=True):
    url: str
    mapped: list[tuple[Endpoint, Endpoint]]  # The operator's mapped hosts, for this tenant.
    message: Message | None  # With none, the URL is only checked.


class SendResult(msgspec.Struct, frozen=True):
    service: str = ""
    error: str | None = None  # A clause, in our own words: Apprise's may quote the URL.
