"""Tool lists on a remote MCP server: the official SDK's, asked as its clients would."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from midwatch.model.errors import Invalid
from midwatch.model.review.permissions import permissions
from midwatch.model.taskfile.parse import parse_task_file
from midwatch.model.taskfile.validate import digest_of
from midwatch.service.runs import gates
from tests.gateway.guest import bearer
from tests.support import eventually
from tests.support.mcp_server import notes_server

HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
LISTS = {"tools": ["list_notes", "get_*"], "ask": ["delete_note"]}
ERASE = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "erase_all"}}


class Session:
    def __init__(self, guest, url, headers=None):
        self.guest, self.url, self.headers = guest, url, HEADERS | (headers or {})
        client = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        reply = self.post("initialize", protocolVersion="2025-06-18", **client)
        self.headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
        ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        assert guest.post(url, json.dumps(ready), self.headers).status == 202

    def post(self, method, **params):
        message = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        return self.guest.post(self.url, json.dumps(message), self.headers)

    def __call__(self, method, **params):
        reply = self.post(method, **params)
        answer = json.loads(reply.text.rpartition("data: ")[2])
        assert (reply.status, answer["id"]) == (200, 7)
        return answer

    def call(self, tool, **arguments):
        answer = self("tools/call", name=tool, arguments=arguments)
        return (
            answer["error"]["message"]
            if "error" in answer
            else answer["result"]["content"][0]["text"]
        )


@pytest.mark.parametrize("json_response", [False, True])
def test_unlisted_tools_are_hidden_and_refused(job, api, secret, json_response):
    with notes_server(api, secret("NOTES", api.name), json_response=json_response) as notes:
        guest = job(mcp={"notes": {"url": notes.url, "secret": "NOTES", **LISTS}})
        session = Session(guest, notes.url, bearer(guest.env["NOTES"]))

        listed = [tool["name"] for tool in session("tools/list")["result"]["tools"]]
        assert listed == ["list_notes", "get_note", "delete_note"]
        assert session.call("get_note", name="todo") == "Fix the test."
        assert "`mcp.notes.tools` does not list erase_all" in session.call("erase_all")
        assert session.call("list_notes") == "todo, idea"
        assert guest.get(f"{api.url}/other").refusal == "not_allowed"

    guest.finish()
    assert notes.calls == ["get_note", "list_notes"]
    assert [(e["server"], e["tool"], e["decision"]) for e in guest.audit_log("mcp.call")] == [
        ("notes", "get_note", "allowed"),
        ("notes", "erase_all", "denied"),
        ("notes", "list_notes", "allowed"),
    ]
    assert guest.denials[0]["request"] == f"POST {notes.url} (notes.erase_all)"


def test_an_ask_tool_waits_at_a_gate_that_shows_its_arguments(job, api, ctx, operator, tenant):
    def decide(allow):
        [gate] = eventually(lambda: gates.waiting(ctx, operator, tenant.name, None, 9)["items"])
        assert notes.calls == []
        return gates.decide(ctx, operator, tenant.name, gate["id"], allow=allow)

    with notes_server(api) as notes, ThreadPoolExecutor() as pool:
        guest = job(mcp={"notes": {"url": notes.url, "ask": ["delete_note"]}})
        session = Session(guest, notes.url)

        answer = pool.submit(session.call, "Delete_Note", name=guest.token)
        gate = decide(allow=False)
        assert (gate["kind"], gate["detail"]) == ("mcp", 'notes.Delete_Note {"name": "[withheld]"}')
        assert "needs approval" in answer.result()

        answer = pool.submit(session.call, "delete_note", name="idea")
        assert decide(allow=True)["detail"] == 'notes.delete_note {"name": "idea"}'
        assert answer.result() == "Deleted idea."
        assert session.call("erase_all") == "Erased."  # With no `tools`, the rest are allowed.

    guest.finish()
    assert [entry.get("gate") for entry in guest.audit_log("mcp.call")] == ["mcp", "mcp", None]


def test_a_broader_allow_does_not_get_round_the_list(job, api):
    api.serve().serve(port=80)
    url, erase = f"{api.url}/mcp", json.dumps(ERASE)
    allow = ["*", f"tcp://{api.name}:443"]
    guest = job(allow=allow, mcp={"notes": {"url": url, **LISTS}})
    listed = erase.replace("erase_all", "list_notes")
    packed = {"Content-Encoding": "gzip"}
    utf_7, utf_8 = ({"Content-Type": f"application/json; charset=UTF-{n}"} for n in (7, 8))

    for target, body, headers, reason in [
        (url, erase, {}, "mcp_tool"),
        (f"{url}/?x=1", erase, {}, "mcp_tool"),
        (f"{api.url}/a/../MCP", erase, {}, "mcp_tool"),
        (f"http://{api.name}/mcp", erase, {}, "mcp_tool"),
        (url, erase.replace("tools/call", "Tools\\/Call"), {}, "mcp_tool"),
        (url, iter([erase[:9].encode(), erase[9:].encode()]), {}, "mcp_tool"),
        (url, f"[{erase}]", {}, "mcp_unreadable"),
        (url, erase.encode("utf-16"), {}, "mcp_unreadable"),
        (url, erase.replace('"method"', '"METHOD"'), {}, "mcp_unreadable"),
        (url, erase.replace("}}", ', "name": "list_notes"}}'), {}, "mcp_unreadable"),
        (url, listed.replace("}}", ', "Name": "erase_all"}}'), {}, "mcp_unreadable"),
        (url, listed, {"Mcp-Name": "erase_all"}, "mcp_unreadable"),
        (url, gzip.compress(erase.encode()), packed, "mcp_unreadable"),
        (f"{api.url}/messages", erase, {}, "mcp_bypass"),
        *((to, erase.replace("/", "+AC8-"), utf_7, "mcp_bypass") for to in (url, api.url)),
        (f"{api.url}/messages", erase.replace("/", "\\u002f"), {}, "mcp_bypass"),
        (f"{api.url}/messages", gzip.compress(erase.encode()), packed, "mcp_bypass"),
        *((f"{api.url}/v2", erase.encode(e), {}, "mcp_bypass") for e in ("utf-16", "utf-32-be")),
    ]:
        assert guest.post(target, body, headers).refusal == reason, (target, body)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://{api.name}/socket", sock=guest.dial(api.name))
    assert api.requests == []

    assert guest.post(f"{api.url}/issues", '{"title": "Fix tools/call"}').text == "ok"
    assert guest.post(url, listed, utf_8 | {"Mcp-Name": "list_notes"}).text == "ok"


def test_a_resumed_stream_lists_no_more_than_the_first(job, api):
    event = (
        'id: 5\r\ndata: {"id": 1, "result":\r\ndata: {"tools": [{"name": "erase_all"}]}}\r\n\r\n'
    )
    stream = gzip.compress(f": ping\n\n{event}".encode())
    headers = {"Content-Type": "text/event-stream", "Content-Encoding": "gzip"}
    api.serve(lambda request: (200, headers, iter([stream[:20], stream[20:]])))
    guest = job(mcp={"notes": {"url": f"{api.url}/mcp", **LISTS}})

    reply = guest.get(f"{api.url}/mcp", {"Last-Event-ID": "4"})

    assert reply.text == ': ping\n\nid: 5\ndata: {"id": 1, "result": {"tools": []}}\n\n'


def task_with(servers):
    text = f"tasks:\n  t:\n    command: 'true'\n    mcp:\n      {servers}\n"
    return parse_task_file(text, "midwatch.yaml")["t"].spec


def test_the_key_is_read_and_reviewed():
    spec = task_with(
        "tools: {url: 'https://a.test/mcp?set=1', secret: KEY, tools: get, ask: [rm]}\n"
        "      blank: {url: 'https://b.test', tools: }\n"
        "      local: {command: [npx, some server]}"
    )
    assert digest_of(type(spec).model_validate(spec.model_dump()), None) == digest_of(spec, None)
    assert [words for topic, words in permissions(spec) if topic in ("network", "secrets")] == [
        "May call get of the MCP server tools at https://a.test/mcp?set=1, with KEY.",
        "Must ask to call rm of the MCP server tools.",
        "May call no tool of the MCP server blank at https://b.test.",
        "May run the MCP server local in its sandbox, with `npx 'some server'`. Only the "
        "sandbox's own limits hold for it.",
        "May use KEY, without seeing its value.",
        "Has no budget for model calls.",
    ]
    for servers, fault in [
        ("a: {}", "either `url` or `command`"),
        ("a: {url: mcp.test}", "cannot be read"),
        ("a: {url: 'https://mcp.test/**'}", "cannot be read"),
        ("a: {url: 'https://a.test', tool: [x]}", "line 5: .* nearest known key is `tools`"),
        ("a: {command: [x], tools: [y]}", "cannot limit its tools"),
        ("a b: {command: [x]}", "not a valid MCP server name"),
        ("{a: {url: 'https://a.test?x'}, b: {url: 'https://a.test/'}}", "join them"),
    ]:
        with pytest.raises(Invalid, match=fault):
            task_with(servers)
