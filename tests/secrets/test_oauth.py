import asyncio
import json
from urllib.parse import urlencode

import pytest

from midwatch.gateway.messages import Refusal
from tests.secrets.authorizer import CLIENT_SECRET, Authorizer
from tests.secrets.harness import Job, reply

TOKEN_URL, MAIL = "https://auth.test/token", "https://mail.test/inbox"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture
def server(harness):
    authorizer = Authorizer()
    harness.set("MAIL", json.dumps(authorizer.grant(TOKEN_URL)), kind="oauth", hosts=["mail.test"])
    return authorizer


def connect(job, server):
    async def answer(request):
        await asyncio.sleep(0.02)  # Long enough for another run to come between.
        authorization = request.headers.get("authorization")
        status, document = server.answer(request.first, authorization, request.body)
        return reply(document, status)

    job.server = answer
    return job


def form(job):
    return urlencode({"grant_type": "refresh_token", **json.loads(job.env["MAIL"])})


def test_tokens_stay_outside_and_a_rotated_one_serves_the_next_run(harness, server):
    for _ in range(2):
        job = connect(harness.job("MAIL"), server)
        tokens = job(TOKEN_URL, FORM, form(job)).json
        restarted = connect(Job(harness, job.attempt), server)
        mail = restarted(MAIL, {"Authorization": f"Bearer {tokens['access_token']}"}).json

        assert (mail["mail"], tokens["expires_in"]) == (3, 3599)
        assert tokens["refresh_token"] == json.loads(job.env["MAIL"])["refresh_token"]
        assert "real-" not in json.dumps([job.env, tokens, mail])
    assert server.round == 2


def test_runs_that_refresh_at_once_never_send_a_spent_token(harness, server):
    jobs = [connect(harness.job("MAIL"), server) for _ in range(4)]

    async def together():
        return await asyncio.gather(*(job.fetch(TOKEN_URL, FORM, form(job)) for job in jobs))

    assert [answer.first for answer in harness.wait(together())] == [200] * 4


def test_a_rotated_token_is_stored_though_the_job_disconnects(harness, server):
    job = connect(harness.job("MAIL"), server)

    async def hang_up():
        asking = asyncio.create_task(job.fetch(TOKEN_URL, FORM, form(job)))
        while not job.sent:
            await asyncio.sleep(0)
        asking.cancel()
        await job.credentials.close()

    harness.wait(hang_up())
    later = connect(harness.job("MAIL"), server)
    assert (later(TOKEN_URL, FORM, form(later)).first, server.round) == (200, 2)


def test_the_refresh_token_goes_to_the_token_endpoint_alone(harness, server):
    job = connect(harness.job("MAIL"), server)
    job(MAIL, FORM, form(job))
    job("https://auth.test/log", FORM, form(job))
    assert not any(b"real-" in request.body for request in job.sent)
    with pytest.raises(Refusal, match="is bound to"):
        job("https://other.test/token", FORM, form(job))


def test_a_failed_or_strange_grant_shows_no_token_and_blocks_no_other(harness, server):
    job = connect(harness.job("MAIL"), server)
    server.round = 5
    refused = job(TOKEN_URL, FORM, form(job))
    assert (refused.first, refused.json["error"]) == (400, "invalid_grant")
    assert b"real-" not in refused.body

    job.server = lambda request: reply({"data": {"token": "real-access-9"}})
    with pytest.raises(Refusal, match="not an OAuth token response"):
        job(TOKEN_URL, FORM, form(job))


def test_a_bare_refresh_token_works_beside_a_plain_client_secret(harness):
    server = Authorizer()
    harness.set("TOKEN", server.grant("")["refresh_token"], kind="oauth", hosts=["auth.test"])
    harness.set("CLIENT", CLIENT_SECRET, hosts=["auth.test"], places=["body"])
    job = connect(harness.job("TOKEN", "CLIENT"), server)
    fields = {"refresh_token": job.env["TOKEN"], "client_secret": job.env["CLIENT"]}
    for _ in range(2):
        assert (
            job(TOKEN_URL, FORM, urlencode({"grant_type": "refresh_token", **fields})).first == 200
        )


def test_one_of_a_jobs_refreshes_at_a_time_asks_the_database(harness, server, monkeypatch):
    job, asked = connect(harness.job("MAIL"), server), []
    vault = job.credentials._state.vault
    begin = vault.begin_refresh
    monkeypatch.setattr(vault, "begin_refresh", lambda *given: asked.append(1) or begin(*given))

    async def together():
        return await asyncio.gather(*(job.fetch(TOKEN_URL, FORM, form(job)) for _ in range(10)))

    assert [answer.first for answer in harness.wait(together())] == [200] * 10
    assert len(asked) == 10
