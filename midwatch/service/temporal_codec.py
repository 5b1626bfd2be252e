"""Encrypts what Midwatch puts into Temporal's histories, under the installation's key."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from midwatch.storage.keyring import Keyring
from midwatch.storage.sealing import TenantKey

_ENCODING = b"binary/midwatch-sealed"
_NAME = "Temporal payload"


class SealingCodec(PayloadCodec):
    """It reads both forms whatever it writes, so the setting can change with runs in flight."""

    def __init__(self, keyring: Keyring, *, sealing: bool) -> None:
        self._keyring, self._sealing = keyring, sealing
        self._key: TenantKey | None = None

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if not self._sealing:
            return list(payloads)
        key = await self._installation_key()
        sealed = (key.seal(_NAME, payload.SerializeToString()) for payload in payloads)
        return [Payload(metadata={"encoding": _ENCODING}, data=data) for data in sealed]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [await self._opened(payload) for payload in payloads]

    async def _opened(self, payload: Payload) -> Payload:
        if payload.metadata.get("encoding") != _ENCODING:
            return payload
        return Payload.FromString((await self._installation_key()).open(_NAME, payload.data))

    async def _installation_key(self) -> TenantKey:
        self._key = self._key or await asyncio.to_thread(self._keyring.installation)
        return self._key


def converter(keyring: Keyring, *, sealing: bool) -> DataConverter:
    coded = replace(DataConverter.default, payload_codec=SealingCodec(keyring, sealing=sealing))
    if not sealing:
        return coded
    # A failure's message is no payload, unless it is moved into one.
    return replace(coded, failure_converter_class=DefaultFailureConverterWithEncodedAttributes)
