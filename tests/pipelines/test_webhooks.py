import hmac
from base64 import b64decode, b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from midwatch.api import webhooks as routes
from midwatch.api.app import create_app
from midwatch.model.errors import Conflict
from midwatch.model.triggers.webhooks import MAX_BODY
from midwatch.service import events
from midwatch.service.pipelines import pipeline_runs
from midwatch.service.tasks import revisions
from midwatch.service.triggers import webhooks
from tests.support import web
from tests.support.postgres import on_both_databases
from tests.support.serving import serving

BODY = b'{"say": "$(touch /x) \xff\x00"}\r\n'


class Sender:
    def __init__(self, flow, http):
        self.flow, self.http = flow, http
        self.renew(rotate=False)

    def renew(self, rotate=True):
        hook = webhooks.reveal(*self.flow.owner, "hooked", rotate=rotate)
        self.path, self.secret = httpx.URL(hook["url"]).path, hook["secret"]

    def post(self, headers=None, body=BODY):
        return self.http.post(self.path, content=body, headers=headers or self.bearer())

    def bearer(self):
        return {"Authorization": f"Bearer {self.secret}"}

    def github(self, body=BODY):
        mac = hmac.new(self.secret.encode(), body, "sha256").hexdigest()
        return {"X-Hub-Signature-256": f"sha256={mac}"}

    def standard(self, body=BODY, age=0):
        time = int(self.flow.ctx.now().timestamp()) - age
        mac = hmac.digest(b64decode(self.secret[6:]), b"msg_1.%d.%s" % (time, body), "sha256")
        signatures = f"v1,old v1,{b64encode(mac).decode()}"
        return {
            "webhook-id": "msg_1",
            "webhook-timestamp": str(time),
            "webhook-signature": signatures,
        }


@pytest.fixture
def sender(flow, monkeypatch):
    # The limits count on the test's clock.
    monkeypatch.setattr(routes, "monotonic", lambda: flow.ctx.now().timestamp())
    flow.apply(hooked={"triggers": {"webhook": True}})
    with serving(create_app(flow.ctx)) as url, web.client(base_url=url) as http:
        yield Sender(flow, http)


def test_each_proof_starts_a_run_with_the_body_as_its_event(flow, sender):
    replies = [sender.post(proof()) for proof in (sender.bearer, sender.github, sender.standard)]
    assert [reply.status_code for reply in replies] == [202] * 3
    assert {reply.json()["run"] for reply in replies} == {run.id for run in flow.runs()}
    flow.admit()
    assert sorted(flow.states("hooked")) == ["queued", "queued", "running"]
    flow.drain()
    pipeline_runs.retry(*flow.owner, replies[0].json()["run"])
    with flow.ctx.db.read() as tx:
        assert [events.load(flow.ctx, tx, run) for run in flow.runs()] == [BODY] * 4
    stored = b"".join(map(Path.read_bytes, (flow.ctx.settings.home / "records").iterdir()))
    assert b"hooked" in stored
    assert b"touch" not in stored
    assert sender.secret.encode() not in stored


def test_wrong_proofs_start_nothing_and_cannot_lock_the_sender_out(flow, sender):
    old = sender.bearer()
    sender.renew()
    wrong = [
        old,
        {"X-Other": "1"},
        {"Authorization": b"Bearer \xe9"},
        sender.github(b"other"),
        sender.standard(b"other"),
        sender.standard(age=301),
        sender.standard() | {"webhook-id": "msg_2"},
        sender.standard() | {"webhook-timestamp": "9" * 5000},
    ]
    assert [sender.post(headers).status_code for headers in wrong] == [401] * len(wrong)
    assert [sender.post(old).status_code for _ in range(4)] == [401, 401, 429, 429]
    assert sender.http.post("/hooks/unknown", headers=sender.bearer()).status_code == 401
    assert sender.http.get("/v1/tenants/acme/runs", headers=sender.bearer()).status_code == 401
    assert flow.runs() == []
    assert sender.post().status_code == 202


@on_both_databases
@pytest.mark.parametrize("header", ["X-GitHub-Delivery", "Idempotency-Key"])
def test_a_repeated_delivery_starts_no_second_run(flow, sender, header):
    with ThreadPoolExecutor(6) as pool:
        ids = ["one"] * 5 + ["two"]
        replies = list(pool.map(lambda id_: sender.post(sender.bearer() | {header: id_}), ids))
    assert sorted(Counter(reply.json()["run"] for reply in replies).values()) == [1, 5]
    assert len(flow.runs()) == 2


def test_size_and_rate_are_limited(flow, sender):
    assert sender.post(body=bytes(MAX_BODY + 1)).status_code == 413
    assert sender.post(body=bytes(MAX_BODY)).status_code == 202
    repeat = sender.bearer() | {"Idempotency-Key": "1"}
    assert Counter(sender.post(repeat).status_code for _ in range(55)) == {202: 49, 429: 6}


def test_it_needs_an_approved_revision_with_the_trigger(flow, sender):
    revisions.revoke(*flow.owner, "hooked")
    assert sender.post().status_code == 409
    flow.apply(hooked={})
    assert sender.post().status_code == 409
    with pytest.raises(Conflict, match="add `triggers"):
        sender.renew()
    revisions.remove(*flow.owner, "hooked")
    assert sender.post().status_code == 401
    assert flow.runs() == []
