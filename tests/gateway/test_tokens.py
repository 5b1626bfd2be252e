"""The token is an attempt's lease on the network."""

import time
from contextlib import closing
from types import SimpleNamespace

import jwt
import pytest

from midwatch.gateway import tokens
from midwatch.model.errors import Fenced
from midwatch.service.attempts.gateway_host import HostGateway
from tests.gateway.guest import bearer, next_attempt, read_all
from tests.support import eventually


def claims(token):
    return jwt.decode(token, options={"verify_signature": False})


def test_a_token_names_its_holder_lasts_ten_minutes_and_works_as_the_key(job, api, secret):
    api.serve()
    real = secret("API_KEY", api.name)
    guest = job(allow=[api.name], secrets=["API_KEY"])
    payload = claims(guest.token)
    assert payload["exp"] - payload["iat"] == 600
    assert (payload["tenant"], payload["run"]) == (guest.attempt.tenant_id, guest.run_id)
    assert (payload["sandbox"], payload["secrets"]) == (guest.sandbox_id, ["API_KEY"])
    for key in (guest.env["API_KEY"], guest.token):
        guest.get(api.url, bearer(key))
    assert [request.headers["Authorization"] for request in api.requests] == [f"Bearer {real}"] * 2
    guest.finish()
    assert [entry["secrets"] for entry in guest.audit_log()] == [["API_KEY"]] * 2


def test_a_connection_outlives_tokens_while_they_are_renewed_and_no_longer(job, api, monkeypatch):
    now = time.time()
    monkeypatch.setattr(tokens, "time", SimpleNamespace(time=lambda: now))
    api.serve()
    api.serve_tcp(read_all, 5432)
    guest = job(allow=[api.name, f"tcp://{api.name}:5432"])
    first, client, tunnel = guest.token, guest.connect(api.url), guest.dial(api.name, 5432)
    while now < claims(first)["exp"]:
        now += 200  # A third of a token's life, which is when the worker renews it.
        guest.renew()
        assert guest.get(api.url, over=client).status == 200
    assert guest.get(api.url, bearer(first)).refusal == "token"
    now = claims(guest.token)["exp"]
    eventually(lambda: guest.get(api.url, over=client).refusal == "token")
    assert read_all(tunnel) == b""
    assert guest.get(api.url).refusal == "token"


def test_a_token_is_refused_in_another_sandbox_or_after_its_run(job, gateway, api, secret):
    api.serve()
    secret("API_KEY", api.name)
    owner, thief = (job(allow=[api.name], secrets=["API_KEY"]) for _ in range(2))
    client = owner.connect(api.url)
    assert thief.get(api.url, bearer(owner.token)).refusal == "token"
    owner.finish()
    assert read_all(client.sock) == b""
    with pytest.raises(ConnectionRefusedError):
        owner.dial(api.name)
    with pytest.raises(Fenced):
        gateway.open(owner.attempt, owner.sandbox_id, owner.path)
    assert thief.get(api.url, bearer(owner.token)).refusal == "token"
    forged = jwt.encode(
        claims(thief.token), bytes(32), headers=jwt.get_unverified_header(thief.token)
    )
    for thief.token in (owner.token, forged, ""):
        assert thief.get(api.url).refusal == "token"
    assert api.requests == []


def test_an_attempt_that_was_replaced_loses_its_network(ctx, job, api):
    api.serve()
    guest = job(allow=[api.name])
    assert guest.get(api.url).status == 200
    next_attempt(ctx, guest.attempt)
    eventually(lambda: guest.get(api.url).refusal == "token")
    with pytest.raises(Fenced):
        guest.renew()


def test_a_job_keeps_its_token_and_ca_after_the_worker_restarts(ctx, job, gateway, api):
    api.serve()
    guest = job(allow=[api.name])
    guest.get(api.url)
    gateway.close()
    with closing(HostGateway(ctx)) as guest.gateway:
        assert guest.gateway.open(guest.attempt, guest.sandbox_id, guest.path).env == guest.env
        assert guest.get(api.url).status == 200
        assert guest.finish().egress_allowed == 2
