"""A hand-written agent in the real stack, with the official MCP client."""

import json
import shutil
from decimal import Decimal

from tests.secrets.real import UNPACK, packed
from tests.secrets.test_real_clients import python
from tests.support import eventually
from tests.support.mcp_server import notes_server
from tests.support.providers import Say, Use, provider
from tests.support.runs import workflow

__all__ = ["python"]

AGENT = """
import asyncio, json, os, sys, httpx2, mcp
from mcp.client.streamable_http import streamable_http_client

def ask(said):
    body = {"model": "gpt-4o-mini", "messages": said}
    reply = httpx2.post(os.environ["MODEL"] + "/v1/chat/completions", json=body, timeout=None)
    return reply.json()["choices"][0]["message"] if reply.is_success else sys.exit(3)

async def work(notes):
    said = [{"role": "user", "content": str([t.name for t in (await notes.list_tools()).tools])}]
    while calls := (answer := ask(said)).get("tool_calls"):
        name, arguments = calls[0]["function"].values()
        try:
            result = (await notes.call_tool(name, json.loads(arguments))).content[0].text
        except mcp.MCPError as error:
            result = str(error)
        said += [answer, {"role": "tool", "tool_call_id": calls[0]["id"], "content": result}]
    return [*said, answer]

async def main():
    key = {"Authorization": "Bearer " + os.environ["NOTES_TOKEN"]}
    async with httpx2.AsyncClient(headers=key, timeout=None) as http:
        transport = streamable_http_client(os.environ["NOTES"], http_client=http)
        async with mcp.Client(transport) as notes:
            return await work(notes)

ask([*asyncio.run(main()), {"role": "user", "content": "Anything else?"}])
"""
SCRIPT = (
    Use("get_note", {"name": "todo"}),
    Use("erase_all", {}),
    Use("delete_note", {"name": "idea"}),
    Say("The notes are tidy."),
)


def test_an_agent_is_limited_in_tools_and_money_and_recorded(midwatch, upstreams, stack, python):
    (folder := midwatch.folder / "files").mkdir()
    shutil.copy(packed(python, "mcp==2.4.1"), folder / "clients.tar.gz")
    (folder / "agent.py").write_text(AGENT)
    midwatch("files", "push", folder)
    model_host, notes_host = upstreams.host(), upstreams.host()
    midwatch.client.secrets.set("NOTES_TOKEN", "the-real-token", hosts=[notes_host.name])

    with (
        provider(model_host, *SCRIPT) as model,
        notes_server(notes_host, "the-real-token") as notes,
    ):
        lists = {"tools": ["get_note"], "ask": ["delete_note"]}
        task = midwatch.task(
            command=f"{UNPACK}; python3 agent.py",
            env={"MODEL": model_host.url, "NOTES": notes.url},
            allow=[model_host.name],
            mcp={"notes": {"url": notes.url, "secret": "NOTES_TOKEN", **lists}},
            monthly_budget="0.001",  # Four calls.
            transcript=True,
            retries=1,
        )
        run = midwatch("run", task, "--detach", json=True)["id"]
        with midwatch.start("transcript", run, "--follow", "--json") as follower:
            [gate] = eventually(lambda: midwatch("gates", json=True))
            assert (gate["kind"], gate["detail"]) == ("mcp", 'notes.delete_note {"name": "idea"}')
            midwatch("gates", "allow", gate["id"])
            record = midwatch("wait", run, json=True, code=3)
            followed = json.loads(follower.communicate()[0])

    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "budget", 1)
    assert "raise `monthly_budget`" in record["message"]
    assert notes.calls == ["get_note", "delete_note"]
    calls = midwatch("calls", run, json=True)
    assert sum(call["input_tokens"] for call in calls) == model.input_tokens == 4000
    assert sum(Decimal(c["cost_usd"]) for c in calls) == Decimal(record["usage"]["model_cost_usd"])
    assert followed == midwatch("transcript", run, json=True)
    assert [entry["text"] for entry in followed if entry["text"]] == [
        "['get_note', 'delete_note']",
        "Fix the test.",
        "The task's `mcp.notes.tools` does not list erase_all; use a tool that it lists.",
        "Deleted idea.",
        "The notes are tidy.",
        "Anything else?",
    ]
    audit_log = midwatch("audit", "--run", run).stdout
    assert "Called the tool get_note of the MCP server notes with NOTES_TOKEN." in audit_log
    assert "Was refused the tool erase_all" in audit_log
    history = workflow(stack, record, lambda handle: handle.fetch_history())
    assert not any(b"are tidy" in event.SerializeToString() for event in history.events)
