"""The gateway's interface to an attempt's secrets and spending, and its cache of secrets."""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple, Protocol

from midwatch.gateway.credentials.scrubber import Scrubber, spellings
from midwatch.gateway.messages import Destination
from midwatch.model.llm.budgets import LimitReached
from midwatch.model.llm.prices import CallInfo, Spend
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.secrets.placeholders import Grant, environment
from midwatch.model.secrets.types import Kind

_MAX_DESTINATIONS = 256
_MAX_FORMER_GRANTS = 16
_MAX_TOKENS = 32
_MAX_WARNINGS = 10


class SecretSnapshot(NamedTuple):
    grants: dict[str, Grant]  # In the task's order.
    revoked: frozenset[str]


class Vault(Protocol):
    """Every method but `now` blocks."""

    def now(self) -> datetime: ...
    def read(self) -> SecretSnapshot: ...
    def warn(self, message: str) -> None: ...
    def claim(self, host: str, ids: Collection[str]) -> None: ...
    def claimed(self, host: str, ids: Collection[str]) -> set[str]: ...
    def begin_refresh(self, name: str, seconds: float) -> bool: ...
    def end_refresh(
        self, grant: Grant, refresh_token: str | None, access_token: str | None
    ) -> None: ...


class Spending(Protocol):
    """Every method blocks."""

    def admit(self, info: CallInfo, *, shared: bool) -> int | LimitReached | None: ...
    def limit_reached(self) -> LimitReached | None: ...
    def withdraw(self, number: int) -> None: ...
    def charge(self, number: int | None, info: CallInfo, spend: Spend, *, shared: bool) -> None: ...
    def report_unmetered(self, route: str) -> None: ...


class BoundSecrets(NamedTuple):
    """The secrets that are bound to one destination."""

    grants: dict[str, Grant]
    signers: list[Grant]  # Those of kind hmac, which sign every request.
    scrubber: Scrubber | None


class SecretCache:
    """The attempt's secrets. `reload` reads them again once they are older than FRESHNESS."""

    def __init__(self, vault: Vault) -> None:
        """Blocks while it loads the secrets."""
        self._vault = vault
        self._read_at = time.monotonic()
        self.grants, self._withdrawn = vault.read()
        self.environment = environment(self.grants.values())
        self._former: list[Grant] = []  # An old value may still work, so it is still scrubbed.
        self._summarize()
        self._lock = asyncio.Lock()
        self._changed_at: dict[str, float] = {}
        self._tokens: dict[str, tuple[str, str]] = {}  # By real value: secret and placeholder.
        self._bound: dict[Destination, BoundSecrets] = {}

    async def reload(self, *, force: bool = False) -> None:
        oldest = time.monotonic() - (0 if force else FRESHNESS)
        if self._read_at > oldest or not self.grants:
            return
        async with self._lock:
            if self._read_at <= oldest:
                begun = time.monotonic()
                self._apply(await asyncio.to_thread(self._vault.read))
                self._read_at = begun

    def withdrawn(self, name: str) -> bool:
        return name in self._withdrawn

    def unchanged(self, names: Iterable[str], since: float) -> bool:
        return not any(
            name in self._withdrawn or self._changed_at.get(name, since) > since for name in names
        )

    def scrub_token(self, name: str, real: str, fake: str) -> None:
        """Also scrub a short-lived token that was obtained with that secret."""
        if real not in self._tokens:
            self._tokens = dict([*self._tokens.items()][-_MAX_TOKENS:]) | {real: (name, fake)}
            self._bound.clear()

    def bound_to(self, destination: Destination) -> BoundSecrets:
        if (bound := self._bound.get(destination)) is None:
            if len(self._bound) >= _MAX_DESTINATIONS:
                self._bound.clear()
            grants = {n: g for n, g in self.grants.items() if g.secret.bound_to(destination)}
            former = [grant for grant in self._former if grant.secret.bound_to(destination)]
            pairs = _pairs([*former, *grants.values()])
            for real, (name, fake) in self._tokens.items():
                if name in grants:
                    pairs |= spellings(real, fake)
            signers = [grant for grant in grants.values() if grant.secret.kind == Kind.HMAC]
            bound = BoundSecrets(grants, signers, Scrubber(pairs) if pairs else None)
            self._bound[destination] = bound
        return bound

    def _apply(self, snapshot: SecretSnapshot) -> None:
        self._withdrawn = snapshot.revoked | (self.grants.keys() - snapshot.grants.keys())
        for name, old in self.grants.items():
            new = snapshot.grants.get(name, old)
            if (new.revision, new.secret) == (old.revision, old.secret):
                continue
            if new.revision != old.revision:
                self._changed_at[name] = time.monotonic()
            # The job keeps the placeholder that it started with, whatever the new value's shape.
            self.grants[name] = replace(old, secret=new.secret, revision=new.revision)
            self._former = [*self._former[-_MAX_FORMER_GRANTS:], old]
            self._bound.clear()
            self._summarize()

    def _summarize(self) -> None:
        grants = self.grants.values()
        self.reads_bodies = any(g.secret.in_bodies or g.secret.kind == Kind.HMAC for g in grants)
        self.jwt_keys = [grant for grant in grants if grant.secret.kind == Kind.JWT]
        self.scrubber_of_all = Scrubber(_pairs([*self._former, *grants]))


def _pairs(grants: Iterable[Grant]) -> dict[bytes, bytes]:
    pairs: dict[bytes, bytes] = {}
    for grant in grants:
        for real, fake in grant.replacements().items():
            pairs |= spellings(real, fake)
    return pairs


@dataclass
class Warnings:
    """Adds each distinct warning to the run's record once."""

    vault: Vault
    reported: frozenset[str] = frozenset()

    async def add(self, *messages: str) -> None:
        for message in messages:
            if message not in self.reported and len(self.reported) < _MAX_WARNINGS:
                self.reported |= {message}
                await asyncio.to_thread(self.vault.warn, message)
