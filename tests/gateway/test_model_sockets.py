"""The Responses API over a WebSocket, as Codex uses it."""

import json
import threading
from contextlib import closing, contextmanager
from decimal import Decimal

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from midwatch.service.reports import details
from midwatch.service.secrets import secret_store
from tests.gateway.guest import bearer, read_all
from tests.support.providers import INPUT, OUTPUT, Say, provider
from tests.support.upstreams import Host

OPENAI = "api.openai.com"
RESPONSES = f"https://{OPENAI}/v1/responses"
CREATE = {"type": "response.create", "model": "gpt-4o-mini", "input": "Hi"}
COST = Decimal("0.00027")
USAGE = {"input_tokens": INPUT, "output_tokens": OUTPUT}


@pytest.fixture
def api(authority):
    """The provider's name leads to a server of this test."""
    with closing(Host(OPENAI, authority)) as host:
        yield host


def open_socket(guest, headers=None):
    sock = guest.dial(OPENAI)
    return connect(f"ws://{OPENAI}/v1/responses", sock=sock, additional_headers=headers)


def ask(socket, message=CREATE):
    """The event that ends the answer."""
    socket.send(json.dumps(message))
    events = map(json.loads, socket)
    return next(event for event in events if event["type"] in ("response.completed", "error"))


def event(kind, **response):
    return json.dumps(
        {"type": f"response.{kind}", "response": {"model": "gpt-4o-mini", **response}}
    )


@contextmanager
def answering(host, handle):
    host.sockets[443].listen()
    with serve(handle, sock=host.sockets[443], ssl=host.tls) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield


def test_a_socket_is_metered_scrubbed_and_stopped_at_the_budget(job, api, secret):
    real = secret("KEY", OPENAI)
    guest = job(allow=[OPENAI], secrets=["KEY"], budget=2 * COST, guardrails={"prompt": True})
    long = CREATE | {"input": "Hi " * 300_000, "stream_id": "main"}
    with (
        provider(api, Say(f"Your key is {real}.")) as model,
        open_socket(guest, bearer(guest.env["KEY"])) as socket,
    ):
        assert ask(socket, CREATE | {"generate": False})["type"] == "response.completed"
        assert guest.env["KEY"] in str(ask(socket))
        assert guest.run.model_cost == COST
        assert socket.ping().wait(30)
        assert ask(socket, CREATE | {"input": "sk-proj-" + "Zq3xT9vLm2" * 5})["status"] == 403
        assert ask(socket, CREATE | {"background": True})["error"]["code"] == "unmeterable"
        assert ask(socket, long)["stream_id"] == "main"
        for message in (long, {"type": "response.steer", "input": "More"}):
            refused = ask(socket, message)
            assert (refused["status"], refused["error"]["code"]) == (402, "budget")

    run = guest.finish()
    assert (run.input_tokens, run.output_tokens) == (model.input_tokens, model.output_tokens)
    assert (run.model_cost, run.warnings, len(model.requests)) == (2 * COST, [], 3)
    assert model.requests[0].headers["authorization"] == f"Bearer {real}"
    assert "Today is" in model.requests[-1].body["instructions"]
    assert {d["reason"]: d["count"] for d in guest.denials} == {
        "leak": 1,
        "unmeterable": 1,
        "budget": 2,
    }


def test_a_job_that_leaves_is_charged_in_full(job, api):
    guest, left = job(allow=[OPENAI], budget=1), threading.Event()

    def slowly(peer):
        peer.recv()
        peer.send(event("created"))
        left.wait(60)
        peer.send(event("completed", usage=USAGE))

    with answering(api, slowly):
        with open_socket(guest) as socket:
            socket.send(json.dumps(CREATE))
            socket.recv()
        left.set()
        run = guest.finish()

    assert (run.model_cost, run.warnings) == (COST, [])


def test_errors_are_free_and_a_response_that_nobody_asked_for_is_not(job, api):
    guest = job(allow=[OPENAI], monthly_budget=1)

    def erratic(peer):
        for _ in range(10):  # More than may be under way at once.
            peer.recv()
            peer.send(json.dumps({"type": "error", "status": 429}))
        peer.recv()
        for message in 2 * [event("created"), event("completed", usage=USAGE)]:
            peer.send(iter([message[:9], message[9:]]))
        peer.send(event("created"))
        peer.send(json.dumps({"type": "response.output_text.delta", "delta": "12345678"}))
        peer.close(4000, "Going away")

    with answering(api, erratic), open_socket(guest) as socket:
        assert [ask(socket)["status"] for _ in range(10)] == [429] * 10
        ask(socket)
        with pytest.raises(ConnectionClosed, match=r"4000 .* Going away"):
            list(socket)

    run = guest.finish()
    assert (run.input_tokens, run.output_tokens) == (2 * INPUT, 2 * OUTPUT + 2)
    assert "estimate" in run.warnings[0]


def test_a_socket_that_cannot_be_allowed_turns_the_job_to_http(job, api, ctx, operator, tenant):
    secret_store.put(
        ctx, operator, tenant.name, "OPENAI_API_KEY", {"value": "k" * 20, "shared": True}
    )
    shared = job(allow=[OPENAI], secrets=["OPENAI_API_KEY"])
    only_http, nothing = job(allow=[f"POST {RESPONSES}"]), job()

    with provider(api) as model:
        for guest in (shared, only_http, nothing):
            headers = bearer(guest.env.get("OPENAI_API_KEY", "none"))
            with pytest.raises(InvalidStatus, match="426"):
                open_socket(guest, headers)
            guest.post(RESPONSES, json.dumps(CREATE), headers)

    assert [asked.transport for asked in model.requests] == ["http", "http"]
    for guest in (shared, only_http):
        run = guest.finish()
        assert (run.model_cost, run.egress_denied) == (COST, 0)
        assert [entry["decision"] for entry in guest.audit_log()] == ["declined", "allowed"]
    nothing.finish()
    assert {denial["allow"] for denial in nothing.denials} == {f"POST {RESPONSES}"}


def test_no_hint_opens_an_unmetered_route(job, ctx, operator, tenant):
    guest = job()
    for method, path in [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/batches"),
        ("GET", "/v1/realtime"),
        ("GET", "/**"),
    ]:
        reply = guest.request(method, f"https://{OPENAI}{path}")
        assert (reply.status, "`allow`" in reply.text) == (403, "chat" in path)
    guest.finish()
    chat = f"POST https://{OPENAI}/v1/chat/completions"
    assert [denial["allow"] for denial in guest.denials] == [chat, None, None, None]
    shown = details.denials(ctx, operator, tenant.name, guest.run_id)
    assert ["cannot count" in d.get("remedy", "") for d in shown] == [False, True, True, True]


def test_an_unmetered_tool_is_refused_on_a_socket(job, api):
    guest = job(allow=[OPENAI], unmetered="refuse")
    server = answering(api, lambda peer: [peer.send(event("completed")) for _ in peer])
    with server, open_socket(guest) as socket:
        answer = ask(socket, CREATE | {"tools": [{"type": "code_interpreter"}]})
    assert answer["error"]["code"] == "unmetered_tool"


@pytest.mark.parametrize("said", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"])
def test_a_call_whose_connection_breaks_is_estimated(job, api, secret, said):
    secret("KEY", OPENAI)
    guest = job(allow=[OPENAI], secrets=["KEY"], budget=1)
    api.serve_tcp(lambda peer: peer.recv(65536) and peer.sendall(said))

    assert guest.post(RESPONSES, json.dumps(CREATE), bearer(guest.env["KEY"])).status == 502

    run = guest.finish()
    assert run.input_tokens == 17
    assert "its tokens are an estimate" in run.warnings[0]


def test_a_raw_connection_to_a_provider_is_unmetered(job, api):
    api.serve_tcp(lambda peer: peer.sendall(b"hello"), 5432)
    strict = job(allow=[f"tcp://{OPENAI}:5432"], unmetered="refuse")
    released = job(allow=[f"tcp://{OPENAI}:5432"])

    assert read_all(strict.dial(OPENAI, 5432)) == b""
    assert read_all(released.dial(OPENAI, 5432)) == b"hello"

    strict.finish()
    assert strict.denials[0]["reason"] == "unmetered"
    assert f"tcp://{OPENAI}:5432, which is not metered" in released.finish().warnings[0]
