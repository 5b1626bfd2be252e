"""Making an installation ready to serve: its key, schema, bucket and first operator."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from midwatch.client import login
from midwatch.model.access import Role
from midwatch.model.errors import Damaged, Unauthenticated
from midwatch.model.names import DEFAULT_TENANT
from midwatch.service.admin import setup
from midwatch.service.context import Context, open_context
from midwatch.service.tenants import accounts, api_keys
from midwatch.settings import Settings
from midwatch.stack.layout import local_url
from midwatch.storage.keyring import new_master_key


def set_up(settings: Settings, *, new_key: bool = False) -> str | None:
    """Idempotent. Returns a new operator key if none existed, or if `new_key` is set."""
    with open_context(settings) as ctx:
        return _prepare(ctx) or (accounts.new_operator_key(ctx) if new_key else None)


def set_up_and_log_in(settings: Settings) -> None:
    with open_context(settings) as ctx:
        if key := _prepare(ctx) or _own_key(ctx):
            login.save(local_url(settings.listen), key, settings.home)


@contextmanager
def demo_key(settings: Settings) -> Iterator[str]:
    """A key of the tenant `default` that is revoked afterwards."""
    with open_context(settings) as ctx:
        made = api_keys.create(ctx, api_keys.INSTALLATION, DEFAULT_TENANT, Role.OWNER, "demo")
        try:
            yield made["key"]
        finally:
            api_keys.revoke(ctx, api_keys.INSTALLATION, made["id"])


def _prepare(ctx: Context) -> str | None:
    path = ctx.settings.master_key_path
    if not path.exists():
        ctx.bucket.ensure()
        # A new key could not decrypt the data, and would be mistaken for the lost one.
        if next(ctx.bucket.list(), None):
            raise Damaged(
                f"The bucket holds data, but its master key is not at {path}; put it back there."
            )
        new_master_key(path)
    setup.prepare(ctx)
    setup.prepare_temporal(ctx)
    return accounts.bootstrap(ctx)


def _own_key(ctx: Context) -> str | None:
    """The API key for the local CLI's login, or None if it is logged in to another server."""
    try:
        key: str = json.loads((ctx.settings.home / "login.json").read_bytes())["api_key"]
    except (FileNotFoundError, ValueError, KeyError):
        return accounts.new_operator_key(ctx)
    with suppress(Unauthenticated):
        api_keys.authenticate(ctx, key)
        return key
    return None
