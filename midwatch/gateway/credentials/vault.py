"""What the gateway needs of the records for one attempt, and how it keeps its copy fresh."""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple, Protocol

from midwatch.gateway.credentials.scrubber import Scrubber, spellings
from midwatch.gateway.messages import Destination
from midwatch.model.llm.prices import Spend
from midwatch.model.network.lease import FRESHNESS
from midwatch.model.secrets.placeholders import Grant, environment
from midwatch.model.secrets.types import Kind

_DESTINATIONS_REMEMBERED = 256
_FORMER_KEPT = 16
_MAX_WARNINGS = 10


class Reading(NamedTuple):
    grants: dict[str, Grant]  # In the task's order.
    revoked: frozenset[str]


class Allowance(NamedTuple):
    spent: Decimal  # By this run, in all its attempts.
    budget: Decimal | None
    shared_left: Decimal | None  # Of the tier's monthly spend on shared keys.
    shared_resets: str


class Vault(Protocol):
    """Every method but `now` blocks."""

    def now(self) -> datetime: ...
    def read(self) -> Reading: ...
    def warn(self, message: str) -> None: ...
    def allowance(self, *, shared: bool) -> Allowance: ...
    def charge(self, spend: Spend, *, shared: bool) -> None: ...
    def claim(self, host: str, ids: Collection[str]) -> None: ...
    def claimed(self, host: str, ids: Collection[str]) -> set[str]: ...
    def begin_refresh(self, name: str, seconds: float) -> bool: ...
    def end_refresh(
        self, grant: Grant, refresh_token: str | None, access_token: str | None
    ) -> None: ...


class Bound(NamedTuple):
    """What is bound to one destination."""

    grants: dict[str, Grant]
    signers: list[Grant]  # Those of kind hmac, which sign every request.
    scrubber: Scrubber | None


class Holdings:
    """The attempt's secrets, never older than the lease allows."""

    def __init__(self, vault: Vault) -> None:
        """Blocks, for the first reading."""
        self._vault = vault
        self._read_at = time.monotonic()
        self.grants, self._withdrawn = vault.read()
        self.environment = environment(self.grants.values())
        self.reads_bodies = self._reads_bodies()
        self._turn = asyncio.Lock()
        self._changed_at: dict[str, float] = {}
        self._former: list[Grant] = []  # An old value may still work, so it is still scrubbed.
        self._bound: dict[Destination, Bound] = {}

    async def freshen(self, *, at_once: bool = False) -> None:
        oldest = time.monotonic() - (0 if at_once else FRESHNESS)
        if self._read_at > oldest or not self.grants:
            return
        async with self._turn:
            if self._read_at <= oldest:
                begun = time.monotonic()
                self._take(await asyncio.to_thread(self._vault.read))
                self._read_at = begun

    def withdrawn(self, name: str) -> bool:
        return name in self._withdrawn

    def unchanged(self, names: Iterable[str], since: float) -> bool:
        return not any(
            name in self._withdrawn or self._changed_at.get(name, since) > since for name in names
        )

    def bound_to(self, destination: Destination) -> Bound:
        if (bound := self._bound.get(destination)) is None:
            if len(self._bound) >= _DESTINATIONS_REMEMBERED:
                self._bound.clear()
            grants = {n: g for n, g in self.grants.items() if g.secret.bound_to(destination)}
            former = [grant for grant in self._former if grant.secret.bound_to(destination)]
            pairs: dict[bytes, bytes] = {}
            for grant in (*former, *grants.values()):
                for real, fake in grant.disguises().items():
                    pairs |= spellings(real, fake)
            signers = [grant for grant in grants.values() if grant.secret.kind == Kind.HMAC]
            bound = Bound(grants, signers, Scrubber(pairs) if pairs else None)
            self._bound[destination] = bound
        return bound

    def _take(self, reading: Reading) -> None:
        self._withdrawn = reading.revoked | (self.grants.keys() - reading.grants.keys())
        for name, old in self.grants.items():
            new = reading.grants.get(name, old)
            if (new.revision, new.secret) == (old.revision, old.secret):
                continue
            if new.revision != old.revision:
                self._changed_at[name] = time.monotonic()
            # The job keeps the placeholder that it started with, whatever the new value's shape.
            self.grants[name] = Grant(new.secret, new.revision, old.seed, old.placeholder)
            self._former = [*self._former[-_FORMER_KEPT:], old]
            self._bound.clear()
            self.reads_bodies = self._reads_bodies()

    def _reads_bodies(self) -> bool:
        return any(g.secret.in_bodies or g.secret.kind == Kind.HMAC for g in self.grants.values())


@dataclass
class Warnings:
    """Tells the run's record each thing once."""

    vault: Vault
    told: frozenset[str] = frozenset()

    async def add(self, *messages: str) -> None:
        for message in messages:
            if message not in self.told and len(self.told) < _MAX_WARNINGS:
                self.told |= {message}
                await asyncio.to_thread(self.vault.warn, message)
