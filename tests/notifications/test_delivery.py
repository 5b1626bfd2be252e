"""Delivery through Apprise, to real servers on loopback."""

import email
import email.policy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from midwatch.model.errors import Conflict, Invalid, NotFound, RateLimited
from midwatch.model.network.addresses import mapped_hosts
from midwatch.service.notifications import channels, outbox, sender
from midwatch.service.notifications.delivery import deliver
from midwatch.service.notifications.sender.messages import Envelope, Message
from tests.support import eventually

HOSTILE = "@channel <b>bold</b> [ok](https://x.test)\r\n.\r\nBcc: x@x.test"


@pytest.fixture
def enqueue(ctx, tenant):
    def enqueue(title="report failed", body="why"):
        with ctx.db.write(tenant.id) as tx:
            outbox.enqueue(ctx, tx, tenant.id, kind="failed", title=title, body=body)

    return enqueue


@pytest.fixture
def send(ctx, tenant):
    """The error for each URL. With no message, they are only checked."""

    def send(urls, message=None):
        mapped = list(mapped_hosts(ctx.settings.egress_hosts, tenant.name).items())
        envelopes = [Envelope(url, mapped, message) for url in urls]
        return [r.error for r in sender.send_all(envelopes, ctx.settings.egress_ca_file)]

    return send


def mail_server(inbox):
    def handle(peer):
        with peer.makefile("rb") as lines:
            peer.sendall(b"220 ready\r\n")
            for line in lines:
                if line.upper().startswith(b"DATA"):
                    peer.sendall(b"354 go on\r\n")
                    text = b"".join(iter(lines.readline, b".\r\n")).replace(b"\n..", b"\n.")
                    inbox.append(email.message_from_bytes(text, policy=email.policy.default))
                peer.sendall(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")

    return handle


def test_a_channel_is_added_tested_and_removed_and_its_url_is_never_seen(
    ctx, owner, upstreams, received
):
    statuses = [200, 401]
    hook = upstreams.host().serve(lambda request: (statuses.pop(0), {}, ""))
    added = channels.add(*owner, "ops", f" jsons://{hook.name}/s3cr3t-path\r\n")
    assert (added["service"], hook.requests) == ("JSON", [])

    assert channels.send_test(*owner, "ops")["delivered_at"]
    assert (hook.requests[0].target, received(hook)[0]["title"]) == (
        "/s3cr3t-path",
        "Midwatch test",
    )
    with pytest.raises(Conflict, match="answered with status 401") as failure:
        channels.send_test(*owner, "ops")

    stored = b"".join(path.read_bytes() for path in (ctx.settings.home / "records").iterdir())
    assert b"channel.added" in stored
    assert b"s3cr3t" not in stored + f"{failure.value}{channels.page(*owner, None, 9)}".encode()
    channels.remove(*owner, "ops")
    with pytest.raises(NotFound):
        channels.send_test(*owner, "ops")
    with pytest.raises(Invalid, match="not one Apprise URL"):
        channels.add(*owner, "ops", "json://a.test\njson://b.test")


def test_a_tenant_tests_one_channel_at_a_time(owner, upstreams, channel):
    answer = threading.Event()
    slow = upstreams.host().serve(lambda request: str(answer.wait(60)))
    channel("ops", f"jsons://{slow.name}?rto=60")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(channels.send_test, *owner, "ops")
        eventually(lambda: slow.requests)
        with pytest.raises(RateLimited):
            channels.send_test(*owner, "ops")
        answer.set()
    assert first.result()["error"] is None


def test_a_notification_is_retried_until_it_arrives_and_given_up_after_days(
    ctx, owner, upstreams, channel, enqueue, later, received
):
    statuses = [503, 200]
    flaky = upstreams.host().serve(lambda request: (statuses.pop(0), {}, ""))
    steady, dead = upstreams.host().serve(), upstreams.host()
    for name, host in {"dead": dead, "flaky": flaky, "steady": steady}.items():
        channel(name, f"jsons://{host.name}")
    enqueue()

    def state():
        return [(c["waiting"], c["error"]) for c in channels.page(*owner, None, 9)["items"]]

    with ThreadPoolExecutor() as workers:
        list(workers.map(deliver, [ctx] * 2))
    assert state() == [
        (1, "the connection was refused"),
        (1, "the service answered with status 503"),
        (0, None),
    ]
    later(days=3)
    deliver(ctx)
    assert state() == [(0, "the connection was refused"), (0, None), (0, None)]
    assert (len(steady.requests), len(flaky.requests)) == (1, 2)
    assert received(flaky)[1]["message"].startswith("why\n\nThis happened at 20")


def test_hostile_text_stays_text_by_mail_push_chat_and_webhook(
    ctx, upstreams, channel, enqueue, received
):
    inbox = []
    mail = upstreams.host().serve_tcp(mail_server(inbox))
    push, chat, hook = (upstreams.host().serve() for _ in range(3))
    channel("mail", f"mailtos://{mail.name}:443?mode=ssl&from=mw@acme.test&to=ops@acme.test")
    channel("push", f"ntfys://{push.name}/night?mode=private")
    channel("chat", f"mmosts://{chat.name}/3ccdd113474722377935511fc85d3dd4")
    channel("hook", f"jsons://{hook.name}")
    enqueue(title="report\r\nBcc: x@x.test", body=HOSTILE)
    deliver(ctx)

    literal = HOSTILE.replace("\r", "\\r")
    assert received(hook)[0]["message"] == received(push)[0]["message"] == literal
    assert "X-Markdown" not in push.requests[0].headers
    [message] = inbox
    assert (message["Subject"], message["Bcc"]) == ("report\\r\\nBcc: x@x.test", None)
    assert message.get_content_type() == "text/plain"
    assert message.get_content().splitlines() == literal.splitlines()
    chat_text = json.loads(chat.requests[0].body)["text"]
    assert "@\u200bchannel <\u200bb>bold<\u200b/b> [ok]\u200b(https://x.test)" in chat_text


def test_a_channel_reaches_no_address_that_the_gateway_would_refuse(upstreams, send):
    inner = upstreams.host().serve(port=80)
    port = inner.sockets[80].getsockname()[1]

    def redirect(request):
        return 307, {"Location": f"http://{request.target[1:]}:{port}/"}, ""

    outer = upstreams.host().serve(redirect)
    urls = [
        f"json://127.0.0.1:{port}",
        f"json://localhost:{port}",
        f"mailto://acme.test:{port}?smtp=127.0.0.1&from=mw@acme.test",
        f"jsons://{outer.name}/127.0.0.1",
        f"jsons://{outer.name}/localhost",
        f"jsons://{outer.name}/2130706433",
    ]
    errors = send(urls, Message("test", "title", "body"))
    assert ["not a public address" in error for error in errors] == [True] * 5 + [False]
    assert "not a host name" in errors[-1]
    assert (len(outer.requests), inner.requests) == (3, [])

    assert send([f"json://{inner.name}"], Message("test", "title", "body")) == [None]


def test_urls_that_would_act_on_the_server_or_mean_nothing_are_refused(send, tmp_path):
    (tmp_path / "key").write_text("{}")
    key = quote(str(tmp_path / "key"))
    causes = {
        "syslog://": "neither mail nor HTTP",
        "dbus://": "neither mail nor HTTP",
        f"discord://{'1' * 18}/{'t' * 64}?template={key}": "may not read files",
        f"mailtos://me:pw@acme.test?pgp=encrypt&pgppub={key}": "may not read files",
        "nosuch://token": "no such service",
        "slack://": "lacks a part",
    }
    for (url, cause), error in zip(causes.items(), send(causes), strict=True):
        assert cause in (error or ""), url
    assert send(["https://hooks.slack.com/services/T0000/B0000/XXXXXXXX"]) == [None]
