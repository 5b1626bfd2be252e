"""An attempt's credentials on real records, with a function in place of the network."""

import inspect
import json
import secrets
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from midwatch.gateway.messages import Body, Destination, Request, Response
from midwatch.model.network.hostnames import DEFAULT_PORTS
from midwatch.model.runs.run import Attempt, Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import runs, tasks
from midwatch.service.secrets import secret_store

TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJydW4iOiIxIn0.c2lnbmF0dXJl"


@dataclass
class Message:
    """A request as the server got it, or a reply as the job got it."""

    first: str | int  # The target, or the status.
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @classmethod
    async def of(cls, first, message):
        body = b"".join([piece async for piece in message.body])
        assert message.body.length in (None, len(body))
        return cls(first, {k.decode().lower(): v.decode() for k, v in message.headers}, body)


def reply(content=b"", status=200, **headers):
    """`content` is JSON, bytes, a list of pieces, or an asynchronous iterator of them."""

    async def pieces():
        for piece in content:
            yield piece

    source = json.dumps(content).encode() if isinstance(content, dict) else content
    body = Body(pieces() if isinstance(content, list) else source)
    return Response(status, _encoded({k.replace("_", "-"): v for k, v in headers.items()}), body)


class Harness:
    def __init__(self, ctx, tenant, operator, runner):
        self.ctx, self.tenant, self.operator, self.wait = ctx, tenant, operator, runner.run

    def set(self, name, value, **options):
        given = {"value": value, **options}
        return secret_store.put(self.ctx, self.operator, self.tenant.name, name, given)

    def job(self, *names, tenant=None, **keys):
        tenant, now = tenant or self.tenant, self.ctx.now()
        spec = TaskSpec(command="true", secrets=names, **keys)
        revision = tasks.Revision(secrets.token_hex(8), spec, None)
        with self.ctx.db.write(tenant.id) as tx:
            tasks.put(tx, tenant.id, {"job": revision}, now, one_off=False)
            run = runs.insert(
                tx,
                tenant_id=tenant.id,
                task="job",
                workspace="default",
                trigger=Trigger.API,
                actor="test",
                digest=revision.digest,
                status=Status.RUNNING,
                attempt=1,
                queued_at=now,
                admitted_at=now,
            )
        return Job(self, Attempt(tenant.id, run.id, 1))


class Job:
    def __init__(self, harness, attempt):
        self.harness, self.attempt = harness, attempt
        self.credentials = secret_store.credentials_for(harness.ctx, attempt)
        self.env = self.credentials.environment
        self.sent = []
        self.used = set()
        self.server = lambda request: reply(b"ok")

    @property
    def run(self):
        with self.harness.ctx.db.read() as tx:
            return runs.find(tx, id=self.attempt.run_id)

    def restrict(self, **restrictions):
        with self.harness.ctx.db.write(self.attempt.tenant_id) as tx:
            runs.update(tx, self.attempt.run_id, restrictions=restrictions)

    def __call__(self, *arguments, **options):
        return self.harness.wait(self.fetch(*arguments, **options))

    async def fetch(self, *arguments, **options):
        response = await self.open(*arguments, **options)
        try:
            return await Message.of(response.status, response)
        finally:
            await response.aclose()

    async def open(self, url, headers=None, body=None, method=None, revoked=()):
        parts = urlsplit(url)
        content = json.dumps(body) if isinstance(body, dict) else body or ""
        request = Request(
            Destination(parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]),
            method or ("GET" if body is None else "POST"),
            (url.partition(parts.netloc)[2] or "/").encode(),
            _encoded({"Host": parts.netloc, **(headers or {})}),
            Body(content.encode() if isinstance(content, str) else content),
            unquote(parts.path) or "/",
            self.used,
        )
        return await self.credentials.exchange(
            request, self._send, revoked=revoked, budget=None, is_token=TOKEN.__eq__
        )

    async def _send(self, request):
        self.sent.append(await Message.of(request.target.decode(), request))
        answer = self.server(self.sent[-1])
        return await answer if inspect.isawaitable(answer) else answer


def _encoded(headers):
    return [(name.encode(), value.encode()) for name, value in headers.items()]
