"""Real SMTP and IMAP servers, aiosmtpd and pymap, behind a host's four mail ports."""

import os
import socket
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from midwatch.stack.part import Part
from midwatch.stack.ports import LOOPBACK, free_port
from tests.support.services import running

USER, PASSWORD = "ann@acme.test", 'real "pass\\word" 7'


class Inbox:
    def __init__(self):
        self.messages = []

    async def handle_DATA(self, server, session, envelope):
        if not session.authenticated:
            return "530 Log in first"
        self.messages.append(envelope.content.decode())
        return "250 OK"


def _authenticate(server, session, envelope, mechanism, login):
    given = login.login.decode(), login.password.decode()
    return AuthResult(success=given == (USER, PASSWORD), handled=False)


def _listens(port):
    with closing(socket.socket()) as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def mail_servers(host, folder):
    """Gives the messages that SMTP accepts. Port 465 offers only AUTH LOGIN."""
    inbox, implicit, starttls, imap = Inbox(), free_port(), free_port(), free_port()
    login = {"authenticator": _authenticate, "ready_timeout": 60}
    smtp = {
        implicit: {"auth_require_tls": False, "auth_exclude_mechanism": ["PLAIN"]},
        starttls: {"tls_context": host.tls, "require_starttls": True},
    }
    pymap = [Path(sys.executable).with_name("pymap"), "--host", LOOPBACK, "--port", str(imap)]
    pymap += ["--no-service", "managesieve", "dict", "--demo-user", USER]
    pymap += ["--demo-password", PASSWORD]
    certificate = {"CERT_FILE": os.fspath(host.certificate)}
    with ExitStack() as servers:
        for port, options in smtp.items():
            controller = Controller(
                inbox, LOOPBACK, port, server_hostname=host.name, **login, **options
            )
            controller.start()
            servers.callback(controller.stop)
        part = Part("pymap", pymap, folder / "pymap.log", lambda: _listens(imap), certificate)
        servers.enter_context(running(part))
        for public, local in {465: implicit, 587: starttls, 143: imap, 993: imap}.items():
            host.forward(local, public)
        yield inbox.messages
