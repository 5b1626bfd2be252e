"""A job without a sandbox: it speaks to the gateway's socket as the guest's relay would."""

import http.client
import secrets
import socket
import ssl
from contextlib import ExitStack, closing
from dataclasses import dataclass
from email.message import Message
from urllib.parse import urlsplit

import sqlalchemy as sa

from midwatch.model.runs.run import Attempt, Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import attempts, egress, runs, tasks
from midwatch.records.audit import audit
from midwatch.sandbox_image.network.preamble import Preamble
from midwatch.service.sync import transfer
from tests.workspaces.guests import FakeGuest

TIMEOUT = 60


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def refusal(self):
        return self.headers["X-Midwatch-Refusal"]


def running(ctx, tenant, task="nightly", **keys):
    """The first attempt of a new run of a task with these keys."""
    spec, now = TaskSpec(command="true", **keys), ctx.now()
    revision = tasks.Revision(f"sha256:{secrets.token_hex(32)}", spec, None)
    with ctx.db.write(tenant.id) as tx:
        tasks.put(tx, tenant.id, {task: revision}, now, one_off=False)
        run = runs.insert(
            tx,
            tenant_id=tenant.id,
            task=task,
            workspace=spec.workspace,
            trigger=Trigger.API,
            actor="test",
            digest=revision.digest,
            tier=tenant.tier,
            status=Status.RUNNING,
            queued_at=now,
        )
    return next_attempt(ctx, Attempt(tenant.id, run.id, 0))


def next_attempt(ctx, before):
    attempt = Attempt(before.tenant_id, before.run_id, before.number + 1)
    with ctx.db.write(attempt.tenant_id) as tx:
        runs.update(tx, attempt.run_id, attempt=attempt.number)
        attempts.insert(tx, attempt, "host", ctx.now())
    transfer.sync_in(ctx, attempt, FakeGuest())
    return attempt


class Guest:
    def __init__(self, ctx, gateway, attempt, folder):
        self.ctx, self.gateway, self.attempt = ctx, gateway, attempt
        self.run_id = attempt.run_id
        self.sandbox_id = secrets.token_hex(4)
        self.path = folder / self.sandbox_id
        self.network = gateway.open(attempt, self.sandbox_id, self.path)
        self.env = self.network.env
        self.tls = ssl.create_default_context(cadata=self.network.ca_pem)
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT
        self._open = ExitStack()
        self.renew()

    def renew(self):
        self.token = self.gateway.issue(self.attempt).jwt

    def dial(self, host, port=443, *, tls=None, name=None):
        sock = self._open.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(TIMEOUT)
        sock.connect(str(self.path))
        sock.sendall(Preamble(host, port, self.token).encode())
        if port == 443 if tls is None else tls:
            name = (name or host).rstrip(".")
            return self._open.enter_context(self.tls.wrap_socket(sock, server_hostname=name))
        return sock

    def connect(self, url, **options):
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        client = self._open.enter_context(closing(http.client.HTTPConnection(parts.netloc)))
        port = parts.port or (443 if secure else 80)
        client.sock = self.dial(client.host, port, tls=secure, **options)
        client.auto_open = False
        return client

    def begin(self, method, url, body=None, headers=None, *, over=None):
        """Send a request, and give the response with its body still to be read."""
        client = over or self.connect(url)
        target = url.removeprefix(f"{urlsplit(url).scheme}://{urlsplit(url).netloc}") or "/"
        client.request(method, target, body, {"Host": urlsplit(url).netloc} | (headers or {}))
        return self._open.enter_context(client.getresponse())

    def request(self, method, url, body=None, headers=None, *, over=None):
        with ExitStack() as once:
            client = over or once.enter_context(closing(self.connect(url)))
            response = self.begin(method, url, body, headers, over=client)
            return Reply(response.status, response.headers, response.read())

    def get(self, url, headers=None, **options):
        return self.request("GET", url, None, headers, **options)

    def post(self, url, body, headers=None, **options):
        return self.request("POST", url, body, headers, **options)

    def finish(self):
        """End the attempt, and give the run's row."""
        self.gateway.release(self.attempt)
        return self.run

    @property
    def run(self):
        with self.ctx.db.read() as tx:
            return runs.find(tx, id=self.run_id)

    @property
    def denials(self):
        with self.ctx.db.read() as tx:
            return egress.denials_of(tx, self.run_id)

    def audit_log(self, kind="request"):
        query = sa.select(audit.c.detail).filter_by(run_id=self.run_id, kind=kind)
        with self.ctx.db.read() as tx:
            return list(tx.scalars(query.order_by(audit.c.seq)))

    def close(self):
        self._open.close()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def read_all(sock):
    """What arrives until the other side closes or resets."""
    data = bytearray()
    try:
        while piece := sock.recv(65536):
            data += piece
    except (ConnectionError, ssl.SSLError):
        pass
    return bytes(data)
