"""`deliver`, to real servers on loopback."""

import email
import email.policy
import json
from base64 import b64decode
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from aiosmtpd.controller import Controller

from midwatch.model.units import MiB
from midwatch.records import notifications
from midwatch.service.notifications import channels
from midwatch.service.results.sending import send_pending
from midwatch.service.runs import requests
from midwatch.stack.ports import LOOPBACK, free_port

REPORT = "# Ventes\n\n1\u202f234 € <b>@channel</b> [ok](https://x.test)"
PNG = b"\x89PNG\r\n\x1a\n\x00picture"
FILES = {"out/report.md": b"\xef\xbb\xbf" + REPORT.encode(), "out/été.png": PNG}
WANTED = {"files": ["out/report.md", "out/*.png"]}


@pytest.fixture
def channel(ctx, tenant, ws):
    def store(name, url):
        sealed = ctx.keyring.of(tenant.id).seal(channels._label(name), url.encode())
        with ctx.db.write(tenant.id) as tx:
            notifications.put_channel(tx, tenant.id, name, "any", sealed)

    return store


@pytest.fixture
def hook(upstreams, channel):
    hook = upstreams.host().serve()
    channel("hook", f"jsons://{hook.name}")
    return hook


@pytest.fixture
def sent(ctx, operator, tenant):
    """Send what is queued, and give the run's deliveries."""

    def sent(ended):
        send_pending(ctx)
        return requests.get(ctx, operator, tenant.name, ended.id)["deliveries"]

    return sent


def forms(delivery):
    return {file["path"]: file["sent_as"] for file in delivery["files"]}


def test_each_service_gets_the_text_and_the_picture(job, sent, channel, hook, upstreams, request):
    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            self.mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
            return "250 OK"

    smtp, mail_host = Controller(Inbox(), LOOPBACK, free_port(), ready_timeout=60), upstreams.host()
    smtp.start()
    request.addfinalizer(smtp.stop)
    mail_host.forward(smtp.port, 80)
    ntfy, chat = upstreams.host().serve(), upstreams.host().serve()
    small = upstreams.host().serve(lambda got: (413 if b"base64" in got.body else 200, {}, ""))
    channel("mail", f"mailto://{mail_host.name}:80?from=a@acme.test&to=b@acme.test")
    channel("ntfy", f"ntfys://{ntfy.name}/night?mode=private")
    channel("chat", f"mmosts://{chat.name}/{'t' * 26}")
    channel("small", f"jsons://{small.name}")

    ended = job(FILES, deliver=WANTED).settle()
    assert {each["status"] for each in ended.deliveries} == {"pending"}
    pictures = {each["channel"]: forms(each).pop("out/été.png") for each in sent(ended)}
    attached = dict.fromkeys(("hook", "mail", "ntfy"), "attachment")
    assert pictures == attached | {"chat": "link", "small": "link"}

    posted = json.loads(hook.requests[0].body)
    assert posted["message"].startswith(REPORT)
    assert posted["message"].endswith(f"/runs/{ended.id}")
    assert [b64decode(each["base64"]) for each in posted["attachments"]] == [PNG]

    mail = smtp.handler.mail
    [picture] = mail.iter_attachments()
    assert (picture.get_filename(), picture.get_content()) == ("été.png", PNG)
    assert mail.get_body(["html", "plain"]).get_content_type() == "text/plain"
    assert REPORT in mail.get_body().get_content().replace("\r\n", "\n")

    [pushed] = ntfy.requests
    assert pushed.body == PNG
    assert parse_qs(urlsplit(pushed.target).query)["message"][0].startswith(REPORT)

    text = json.loads(chat.requests[0].body)["text"]
    assert "@channel" not in text
    assert text.endswith(f"/files/default?path=out%2F%C3%A9t%C3%A9.png&run={ended.id}")


def test_it_stays_quiet_when_nothing_changed_unless_told_otherwise(job, sent, hook):
    def deliveries(stdout=b"", **keys):
        return sent(job(FILES, stdout, deliver=WANTED | keys).settle())

    assert len(deliveries()) == 1
    assert deliveries() == []
    assert forms(deliveries(when="always")[0]) == {
        "out/report.md": "message",
        "out/été.png": "attachment",
    }
    assert deliveries(b"\x1b[1m3 new\x1b[0m\n", output=True)[0]["output"]
    assert json.loads(hook.requests[-1].body)["message"].startswith("3 new\n\nhttp")
    assert deliveries(b"3 new\n", output=True) == []
    assert len(hook.requests) == 3


def test_secrets_and_unreadable_files_stay_in_and_large_files_get_a_link(ws, job, sent, hook):
    secret = "hunter2-very-secret-7781"
    ws.push({"out/.env": f"DB_PASSWORD={secret}".encode(), "private": b"not for the job"})
    files = {"out/a.md": secret.encode("utf-16"), "out/b.csv": secret.encode()}
    files |= {"out/large": bytes(11 * MiB), "out/long.txt": b"word " * 10_000}
    ended = job(files, read=["out"], deliver={"files": ["**"], "when": "always"}).settle()
    [delivery] = sent(ended)
    assert forms(delivery) == {
        "out/a.md": "withheld",
        "out/b.csv": "withheld",
        "out/large": "link",
        "out/long.txt": "message",
    }
    posted = json.loads(hook.requests[0].body)
    assert (
        "b.csv was withheld, as it has the value of DB_PASSWORD in out/.env." in posted["message"]
    )
    assert "The rest is at the link.\n\nhttp" in posted["message"]
    assert not posted["attachments"]
    assert secret not in posted["message"]


def test_a_failing_channel_is_retried_and_never_fails_the_run(
    ctx, operator, tenant, job, sent, channel, upstreams
):
    statuses = [503, 200]
    flaky = upstreams.host().serve(lambda _: (statuses.pop(0), {}, ""))
    for name in ("flaky", "removed", "unnamed"):
        channel(name, f"jsons://{flaky.name}")
    ended = job(FILES, deliver=WANTED | {"to": ["flaky", "removed", "typo"]}).settle()
    channels.remove(ctx, operator, tenant.name, "removed")
    assert (ended.status, ended.version) == ("succeeded", 1)
    assert [(each["status"], each["error"]) for each in sent(ended)] == [
        ("pending", "the service answered with status 503"),
        ("failed", "the channel was removed"),
        ("failed", "there is no such channel"),
    ]
    ctx.now.time += timedelta(minutes=1)
    assert (sent(ended)[0]["status"], statuses) == ("sent", [])


def test_a_secret_in_the_name_of_a_file_stays_in(ws, job, sent, hook):
    secret = "hunter2-very-secret-7781"
    ws.push({".env": f"DB_PASSWORD={secret}".encode()})
    files = {f"out/{secret}.png": PNG, f"out/{secret}/large": bytes(11 * MiB)}
    [delivery] = sent(job(files, deliver={"files": ["out"]}).settle())
    assert list(forms(delivery).values()) == ["withheld"] * 2
    assert secret.encode() not in hook.requests[0].body
