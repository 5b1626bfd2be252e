"""libpq through the gateway's login to a real PostgreSQL, with and without TLS on each side."""

import asyncio
import socket
import ssl
from contextlib import suppress

import psycopg
import pytest

from midwatch.gateway.messages import Destination, Refusal
from midwatch.stack.ports import LOOPBACK
from tests.support.authority import Authority

HOST = "db.test"


@pytest.fixture
def overrides():
    return {"egress_hosts": {"inside.test:5432": f"{LOOPBACK}:1"}}


async def splice(one, other):
    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.transport.abort()

    await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))


@pytest.fixture
def log_in(harness, postgres, tmp_path):
    """`certified` is the name on the certificate of a TLS front, if there is to be one."""
    authority = Authority(tmp_path)

    async def attempt(job, host, certified, options):
        handlers = []

        async def front(reader, writer):
            with suppress(OSError, EOFError):
                await reader.readexactly(8)
                writer.write(b"S")
                await writer.start_tls(authority.server_context(certified))
                await splice(
                    (reader, writer), await asyncio.open_connection(LOOPBACK, postgres.port)
                )
            writer.transport.abort()

        async def connect():
            if not certified:
                return await asyncio.open_connection(LOOPBACK, postgres.port)
            ours, theirs = socket.socketpair()
            protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(), tracked(front))
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, theirs)
            return await asyncio.open_connection(sock=ours)

        async def gateway(reader, writer):
            with suppress(Refusal):
                ends = await job.credentials.relay_tcp(
                    Destination("tcp", host, 5432),
                    (reader, writer),
                    connect,
                    revoked=(),
                    used=job.used,
                    job_tls=lambda: authority.server_context(host),
                    upstream_tls=ssl.create_default_context(cafile=authority.file),
                )
                await splice(*ends)
            writer.close()
            with suppress(OSError):
                await writer.wait_closed()

        def tracked(handler):
            return lambda *streams: handlers.append(asyncio.create_task(handler(*streams)))

        def query(port):
            with psycopg.connect(hostaddr=LOOPBACK, port=port, **options) as connection:
                return connection.execute("SELECT current_user").fetchone()[0]

        async with await asyncio.start_server(tracked(gateway), LOOPBACK) as server:
            try:
                return await asyncio.to_thread(query, server.sockets[0].getsockname()[1])
            except psycopg.OperationalError as error:
                return str(error)
            finally:
                await asyncio.gather(*handlers)

    def run(value, host=HOST, certified=None, **options):
        harness.set("DB", value, kind="postgres", hosts=[host])
        job = harness.job("DB")
        assert postgres.password not in job.env["DB"]
        bare = {"password": job.env["DB"], "user": postgres.user, "dbname": "postgres"}
        given = {"conninfo": job.env["DB"]} if "://" in value else bare
        return harness.wait(attempt(job, host, certified, {"sslmode": "disable"} | given | options))

    return run


def url(postgres, host=HOST, query="", password=None):
    return f"postgresql://{postgres.user}:{password or postgres.password}@{host}/postgres{query}"


def test_a_placeholder_logs_in_wherever_the_connection_is_safe(log_in, postgres):
    assert log_in(url(postgres, query="?channel_binding=require"), certified=HOST) == postgres.user
    assert log_in(postgres.password, certified=HOST, sslmode="require") == postgres.user
    assert log_in(url(postgres, query="?sslmode=disable")) == postgres.user
    assert log_in(url(postgres, "inside.test"), "inside.test") == postgres.user


def test_the_client_is_told_why_a_login_fails(log_in, postgres):
    assert "does not offer TLS" in log_in(url(postgres))
    assert "cannot be verified" in log_in(url(postgres), certified="other.test")
    assert f"is the password of {postgres.user}" in log_in(url(postgres), user="postgres")
    wrong = url(postgres, password="not-the-password")
    assert "password authentication failed" in log_in(wrong, certified=HOST)
    guessed = log_in(url(postgres), certified=HOST, password="the-jobs-own")
    assert "password authentication failed" in guessed
