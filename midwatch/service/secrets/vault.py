"""Encryption of secrets at rest, and the database access for one attempt's credentials."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import msgspec

from midwatch.gateway.credentials.vault import SecretSnapshot
from midwatch.model.errors import Damaged, Fenced
from midwatch.model.runs.run import Attempt
from midwatch.model.secrets.placeholders import Grant, grant_of
from midwatch.model.secrets.values import Secret, oauth_grant
from midwatch.records import runs, secrets
from midwatch.records.secrets import SHARED, SecretRow
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.storage.sealing import TenantKey

_FORMAT = b"\x01"


def seal(ctx: Context, owner: str, secret: Secret) -> bytes:
    return _key(ctx, owner).seal(f"secret/{secret.name}", _FORMAT + msgspec.json.encode(secret))


def unseal(ctx: Context, row: SecretRow) -> Secret:
    plain = _key(ctx, row.owner).open(f"secret/{row.name}", row.sealed)
    if not plain.startswith(_FORMAT):
        raise Damaged(f"The secret {row.name} was stored by a newer release; upgrade Midwatch.")
    return msgspec.json.decode(plain[len(_FORMAT) :], type=Secret)


def _key(ctx: Context, owner: str) -> TenantKey:
    return ctx.keyring.installation() if owner == SHARED else ctx.keyring.of(owner)


@dataclass
class AttemptVault:
    ctx: Context
    attempt: Attempt
    names: tuple[str, ...]
    _opened: dict[str, tuple[bytes, Grant]] = field(default_factory=dict, repr=False)

    def now(self) -> datetime:
        return self.ctx.now()

    def read(self) -> SecretSnapshot:
        with self.ctx.db.read() as tx:
            rows = secrets.usable(tx, self.attempt.tenant_id, self.names)
            run = runs.find(tx, id=self.attempt.run_id)
        grants = {name: self._grant(rows[name]) for name in self.names if name in rows}
        return SecretSnapshot(
            grants, frozenset(run.restrictions.get("revoke", ()) if run else self.names)
        )

    def warn(self, message: str) -> None:
        with suppress(Fenced), self.ctx.db.write(self.attempt.tenant_id) as tx:
            runs.warn_once(tx, runs.fence(tx, self.attempt), message)

    def claim(self, host: str, ids: Collection[str]) -> None:
        with suppress(Fenced), self.ctx.db.write(self.attempt.tenant_id) as tx:
            runs.fence(tx, self.attempt)
            secrets.claim(tx, self.attempt.tenant_id, host, ids, self.now())

    def claimed(self, host: str, ids: Collection[str]) -> set[str]:
        with self.ctx.db.read() as tx:
            return secrets.claimed(tx, self.attempt.tenant_id, host, ids)

    def begin_refresh(self, name: str, seconds: float) -> bool:
        """Take the secret's OAuth refresh lock. Return False if another run holds it."""
        with self.ctx.db.write(self.attempt.tenant_id) as tx:
            runs.fence(tx, self.attempt)
            row, now = secrets.find(tx, self.attempt.tenant_id, name), self.now()
            if row and row.refreshing_until and row.refreshing_until > now:
                return False
            if row:
                secrets.update(tx, row, refreshing_until=now + timedelta(seconds=seconds))
            return True

    def end_refresh(
        self, grant: Grant, refresh_token: str | None, access_token: str | None
    ) -> None:
        """Not fenced: the provider has retired the old token, even if the attempt is over."""
        tenant_id, secret = self.attempt.tenant_id, grant.secret
        with self.ctx.db.write(tenant_id) as tx:
            row = secrets.find(tx, tenant_id, secret.name)
            if row is None or row.revision != grant.revision:
                return  # The secret was set or removed meanwhile; keep that change.
            secret = unseal(self.ctx, row)
            old = oauth_grant(secret.value)
            if refresh_token and refresh_token != old.refresh_token:
                document = old.document and old.document | {"refresh_token": refresh_token}
                secret = replace(secret, value=json.dumps(document) if document else refresh_token)
                detail, run_id = {"name": secret.name}, self.attempt.run_id
                audit_log.record(
                    self.ctx, tx, tenant_id, audit_log.SYSTEM, "secret.rotated", detail, run_id
                )
            secret = replace(secret, access_token=access_token or secret.access_token)
            sealed = seal(self.ctx, tenant_id, secret)
            secrets.update(tx, row, sealed=sealed, refreshing_until=None)

    def _grant(self, row: SecretRow) -> Grant:
        known = self._opened.get(row.name)
        if known is None or known[0] != row.sealed:
            seed = self.ctx.keyring.of(self.attempt.tenant_id).mac("placeholder", row.name.encode())
            known = row.sealed, grant_of(unseal(self.ctx, row), row.revision, seed)
            self._opened[row.name] = known
        return known[1]
