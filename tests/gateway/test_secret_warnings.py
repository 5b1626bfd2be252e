"""A secret that cannot work where the task uses it draws a warning."""

from base64 import b64encode

import pytest
from websockets.sync.client import connect

from midwatch.model.network.policy import Policy
from midwatch.model.secrets.fit import misfit
from midwatch.model.secrets.parse import define
from midwatch.model.task import TaskSpec
from tests.gateway.servers import echoing_websocket
from tests.support import eventually


@pytest.mark.parametrize(
    ("given", "allow", "warning"),
    [
        ({}, ["a.test"], None),
        ({}, ["a.test", "tcp://a.test:22"], None),
        ({}, ["tcp://a.test:443"], "use an HTTPS API"),
        ({}, ["*", "tcp://a.test:587"], "--kind mail"),
        ({}, ["tcp://a.test:5432"], "--kind postgres"),
        ({"hosts": []}, ["a.test"], "bound to no host"),
        ({"value": "rediss://:made-up@a.test"}, ["a.test"], "is a rediss URL"),
        ({"value": "-----BEGIN EC PRIVATE KEY-----"}, ["a.test"], "cannot sign"),
        ({"kind": "mail"}, ["tcp://a.test:993"], None),
        ({"kind": "mail"}, ["a.test:465", "tcp://a.test:995"], "only in logins to SMTP and IMAP"),
        ({"value": "smtps://ann:made-up@a.test:1465"}, ["tcp://a.test:1465"], None),
        ({"kind": "postgres"}, ["tcp://a.test:6543"], "only in logins to PostgreSQL"),
    ],
)
def test_the_rules_show_when_a_secret_cannot_work(given, allow, warning):
    secret = define("KEY", {"value": "made-up", "hosts": ["a.test"]} | given)
    found = misfit(secret, Policy.of(TaskSpec(command="true", allow=tuple(allow))))
    assert warning in found if warning else found is None


def test_a_raw_connection_warns_even_if_tls_hides_the_placeholder(job, api, secret):
    secret("KEY", api.name)
    api.serve_tcp(lambda peer: peer.sendall(b"hi"))
    guest = job(allow=[f"tcp://{api.name}:443"], secrets=["KEY"])
    guest.dial(api.name, tls=False)
    eventually(lambda: guest.run.warnings)
    assert "KEY is not swapped on the raw connection" in guest.run.warnings[0]


def test_a_placeholder_on_a_raw_connection_to_any_host_warns(job, api, other, secret):
    secret("KEY", api.name)
    other.serve_tcp(lambda peer: peer.sendall(peer.recv(999)), 5432)
    guest = job(allow=[api.name, f"tcp://{other.name}:5432"], secrets=["KEY"])
    client, sent = guest.dial(other.name, 5432), b64encode(f"\0ann\0{guest.env['KEY']}".encode())
    client.sendall(sent)
    assert client.recv(999) == sent
    [warning] = guest.run.warnings
    assert f"KEY is not swapped on the raw connection tcp://{other.name}:5432" in warning


def test_a_placeholder_in_a_websocket_message_warns(job, api, secret):
    secret("KEY", api.name)
    guest = job(allow=[api.name], secrets=["KEY"])
    raw = guest.dial(api.name, tls=False)
    with echoing_websocket(api), connect(f"wss://{api.name}", sock=raw, ssl=guest.tls) as peer:
        for message in ("x" * 300, guest.env["KEY"]):
            assert guest.run.warnings == []
            peer.send(message)
            while peer.recv() != message:
                pass
    [warning] = guest.run.warnings
    assert "KEY in a WebSocket message" in warning


def test_digest_authentication_and_a_placeholder_in_a_form_warn(job, api, secret):
    secret("KEY", api.serve().name)
    guest = job(allow=[api.name], secrets=["KEY"])
    guest.get(api.url, {"Authorization": 'Digest username="ann", response="6629fae4"'})
    guest.post(api.url, f"password={guest.env['KEY']}")
    digest, form = guest.run.warnings
    assert "HTTP Digest" in digest
    assert "set it again with --in" in form
