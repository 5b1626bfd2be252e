from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from midwatch import Client
from midwatch.model.errors import Conflict, Forbidden, Invalid, NotFound, Unauthenticated
from midwatch.records.audit import audit
from midwatch.service.tenants import accounts, api_keys
from tests.support.postgres import on_both_databases


def test_a_key_works_until_it_is_revoked_and_is_stored_nowhere(ctx, acme, url, client):
    new = client.for_tenant("acme").keys.create("owner", "laptop")
    with Client(url, new["key"]) as owner:
        assert [(key["id"], key["label"]) for key in owner.keys.list()] == [(new["id"], "laptop")]
        assert owner.keys.revoke(new["id"])["revoked_at"]
        with pytest.raises(Unauthenticated, match="revoked"):
            owner.keys.list()

    stored = b"".join(path.read_bytes() for path in (ctx.settings.home / "records").iterdir())
    assert new["id"].encode() in stored
    assert new["key"][-32:].encode() not in stored
    with ctx.db.read() as tx:
        entries = sa.select(audit.c.kind, audit.c.actor).filter_by(tenant_id=acme.id)
        assert tx.execute(entries.order_by(audit.c.seq)).all()[-1] == (
            "key.revoked",
            f"key:{new['id']} (laptop)",
        )


def test_an_owner_can_neither_create_nor_revoke_a_key_beyond_its_tenant(acme, url, client):
    client.tenants.create("bolt", "small")
    foreign = [client.for_tenant("bolt").keys.create("owner"), client.keys.create("billing")]
    with Client(url, client.for_tenant("acme").keys.create("owner")["key"]) as owner:
        assert owner.keys.create("developer")["tenant"] == "acme"
        for role in ("operator", "billing"):
            with pytest.raises(Forbidden):
                owner.keys.create(role)
            with pytest.raises(Invalid, match="spans all tenants"):
                owner._connection.call("POST", "/v1/tenants/acme/keys", json={"role": role})
        for key in foreign:
            with pytest.raises(NotFound):
                owner.keys.revoke(key["id"])


def test_the_first_start_makes_one_operator_key_and_the_last_cannot_be_revoked(ctx):
    first = api_keys.authenticate(ctx, accounts.bootstrap(ctx))
    assert accounts.bootstrap(ctx) is None
    with pytest.raises(Conflict, match="last operator key"):
        api_keys.revoke(ctx, first, first.key_id)
    second = api_keys.authenticate(ctx, accounts.new_operator_key(ctx))
    api_keys.revoke(ctx, second, first.key_id)
    with pytest.raises(Unauthenticated):
        api_keys.caller_of(ctx, first.key_id)


@on_both_databases
def test_of_those_who_create_a_tenant_at_once_one_wins(ctx, operator):
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(accounts.create, ctx, operator, "acme", "small") for _ in range(4)]
    assert sorted(type(each.exception()).__name__ for each in tries) == [
        *["Conflict"] * 3,
        "NoneType",
    ]
