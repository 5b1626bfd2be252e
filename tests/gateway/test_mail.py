"""The mail login against servers that misbehave. Real ones are in tests/secrets."""

from base64 import b64encode
from contextlib import closing

import pytest

from midwatch.service.secrets import secret_store
from tests.gateway.guest import read_all
from tests.support.upstreams import MAIL_PORTS, Host

PASSWORD = b"real-password"
SMTP_GREETING, SMTP_OFFER = b"220 hi", b"250-hi\r\n250 AUTH PLAIN"


@pytest.fixture
def api(authority):
    with closing(Host("mail.test", authority, MAIL_PORTS)) as host:
        yield host


@pytest.fixture
def other(authority):
    with closing(Host("other.test", authority, (443, 465))) as host:
        yield host


@pytest.fixture
def talk(ctx, operator, tenant, job, api):
    """Send commands to a server that answers each line with its next reply. Give what each got."""

    def run(port, replies, commands, value=None, starttls=None, **options):
        received = []

        def serve(peer):
            with peer.makefile("rb") as lines:
                for answer in replies:
                    peer.sendall(answer + b"\r\n")
                    if answer is replies[-1] and not options.get("listens"):
                        return
                    received.append(lines.readline().rstrip())
                    if starttls and b"STARTTLS" in received[-1]:
                        peer.sendall(b"220 go\r\n")
                        starttls.wrap_socket(peer, True).close()

        given = {"value": value or PASSWORD.decode(), "kind": "mail", "hosts": [api.name]}
        secret_store.put(ctx, operator, tenant.name, "MAIL", given)
        api.serve_tcp(serve, port)
        guest = job(allow=[f"tcp://{api.name}:{port}"], secrets=["MAIL"])
        fake = guest.env["MAIL"].rpartition("@")[0].rpartition(":")[2] or guest.env["MAIL"]
        client = guest.dial(api.name, port, tls=port in (465, 993))
        client.sendall(commands(fake.encode()) + b"\r\nQUIT\r\n")
        return read_all(client), received

    return run


def auth(user):
    return lambda password: b"AUTH PLAIN " + b64encode(b"\0%b\0%b" % (user, password))


@pytest.mark.parametrize(
    ("port", "replies"),
    [(587, [SMTP_GREETING, SMTP_OFFER, b"502 no"]), (143, [b"* OK hi", b"midwatch BAD no"])],
)
def test_a_server_without_tls_gets_no_login(talk, port, replies):
    seen, received = talk(port, replies, auth(b"ann"), listens=True)
    assert b"does not offer STARTTLS" in seen
    assert [line for line in received if line][-1].endswith(b"STARTTLS")


def test_a_certificate_for_another_name_gets_no_login(talk, other):
    seen, _ = talk(587, [SMTP_GREETING, SMTP_OFFER, b"never"], auth(b"ann"), starttls=other.tls)
    assert b"cannot be verified" in seen


def test_the_servers_answer_to_the_password_is_not_passed_on(talk):
    replies = [SMTP_GREETING, SMTP_OFFER, b"334 ", b"535 starts with " + PASSWORD[:9]]
    seen, received = talk(465, replies, auth(b"ann"))
    assert received[-1] == b64encode(b"\0ann\0" + PASSWORD)
    assert b"refused the login (535)" in seen
    assert PASSWORD[:9] not in seen


def test_only_the_first_login_is_swapped_and_a_later_echo_is_masked(talk):
    replies = [b"* OK hi", b"* CAPABILITY IMAP4rev1\r\nmidwatch OK", b"+ go", b"+ go"]
    replies += [b"midwatch OK " + PASSWORD, b"* 1 FETCH {13}\r\n" + PASSWORD, b"* BYE"]

    def commands(fake):
        return b'a LOGIN "a\\"nn" {%d+}\r\n%b\r\nb LOGIN ann %b' % (len(fake), fake, fake)

    seen, received = talk(993, replies, commands)
    assert received[1:4] == [b"midwatch LOGIN {4}", b'a"nn {13}', PASSWORD]
    assert received[4].startswith(b"b LOGIN ann midwatch")
    assert b"a OK Logged in\r\n* 1 FETCH {13}\r\nxxxxxxxxxxxxx\r\n" in seen


@pytest.mark.parametrize(
    ("user", "message"), [(b"bob", b"only for the user in its URL"), (b"ann\r\nDATA", b"malformed")]
)
def test_the_password_of_a_url_is_only_for_its_user(talk, user, message):
    url = f"smtps://ann:{PASSWORD.decode()}@mail.test"
    seen, received = talk(465, [SMTP_GREETING, SMTP_OFFER], auth(user), url, listens=True)
    assert message in seen
    assert not any(b"AUTH" in line for line in received)
