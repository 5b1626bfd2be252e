import json
from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.client import connect

from midwatch.gateway.credentials.transcript import TranscriptRecorder
from midwatch.model.errors import Unavailable
from midwatch.model.llm.conversation import DIALECTS
from midwatch.model.llm.prices import Spend
from midwatch.model.llm.providers import Dialect
from midwatch.model.runs.run import Outcome, Status
from midwatch.records import logs
from midwatch.service import transcripts
from midwatch.service.admin import backup
from midwatch.service.attempts.gateway_host import HostGateway
from midwatch.service.context import open_context
from midwatch.service.runs import settlement
from midwatch.service.workspaces import prune
from tests.gateway.guest import Guest, bearer
from tests.support import eventually
from tests.support.providers import Say, Use, provider
from tests.support.served import owner, url

__all__ = ["owner", "url"]

SYSTEM, QUESTION, LOOKING, RESULT, ANSWER = (
    "Be terse.",
    "What is in a.txt?",
    "Let me look.",
    "42",
    "Ça: 42.",
)
ARGUMENTS = {"path": "a.txt"}
SCRIPT = (Use("read", ARGUMENTS, LOOKING), Say(ANSWER))
CONVERSATION = [
    ("system", SYSTEM, None, None),
    ("user", QUESTION, None, None),
    ("assistant", LOOKING, None, None),
    ("assistant", "", "read", ARGUMENTS),
    ("tool", RESULT, "read", None),
    ("assistant", ANSWER, None, None),
]


def chat(number, stream):
    call = {"id": f"call_{number}", "function": {"name": "read", "arguments": '{"path":"a.txt"}'}}
    first = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    then = [
        {"role": "assistant", "content": LOOKING, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": RESULT},
    ]
    start = {"model": "gpt-4o-mini", "stream": stream}
    return "/v1/chat/completions", [start | {"messages": m} for m in (first, first + then)]


def messages(number, stream):
    use = {"type": "tool_use", "id": f"toolu_{number}", "name": "read", "input": {"path": "/a.txt"}}
    cached = {"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": [{"text": RESULT}]}
    thought = {"type": "thinking", "thinking": "Hm."}
    then = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [thought, {"type": "text", "text": LOOKING}, use]},
        {"role": "user", "content": [result]},
    ]
    return "/v1/messages", [
        {
            "model": "claude-sonnet-4-5",
            "stream": stream,
            "system": [{"text": f"x-anthropic-billing-header: cch={len(m)};"}, {"text": SYSTEM}],
            "messages": m,
        }
        for m in ([{"role": "user", "content": [cached]}], then)
    ]


def responses(number, stream, stored=False):
    call = {"type": "function_call", "call_id": f"call_{number}", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
    said = {"role": "assistant", "content": [{"type": "output_text", "text": LOOKING}]}
    then = {"input": [{"role": "user", "content": QUESTION}, said, call, result]}
    if stored:
        then = {"previous_response_id": f"resp_{number}", "input": [result]}
    start = {"model": "gpt-4o-mini", "stream": stream, "instructions": SYSTEM}
    return "/v1/responses", [start | {"input": QUESTION}, start | then]


def gemini(method):
    first = [{"role": "user", "parts": [{"text": QUESTION}]}]
    then = [
        {"role": "model", "parts": [{"text": LOOKING[:3]}]},
        {"role": "model", "parts": [{"text": LOOKING[3:]}]},
        {"role": "model", "parts": [{"functionCall": {"name": "read", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "read", "response": 42}}]},
    ]
    start = {"systemInstruction": {"parts": [{"text": SYSTEM}]}}
    path = f"/v1beta/models/gemini-2.5-flash:{method}"
    return path, [start | {"contents": contents} for contents in (first, first + then)]


@pytest.fixture
def transcript_of(ctx, operator, tenant):
    def read(guest):
        entries, page = [], {"end": 0, "more": True}
        while page["more"]:
            page = transcripts.read(ctx, operator, tenant.name, guest.run_id, page["end"])
            entries += page["entries"]
        return entries

    return read


def blobs_of(guest):
    return f"tenants/{guest.attempt.tenant_id}/blobs/"


def said(entries):
    return [(e["role"], e["text"], e["tool"], e["input"]) for e in entries]


def ask(guest, api, *texts, role="user"):
    body = {"model": "gpt-4o-mini", "messages": [{"role": role, "content": t} for t in texts]}
    return guest.post(f"{api.url}/v1/chat/completions", json.dumps(body))


def test_each_format_gives_the_same_conversation_streamed_or_not(job, api, transcript_of):
    forms = [
        *(lambda n, f=f, s=s: f(n, s) for f in (chat, messages, responses) for s in (False, True)),
        lambda n: responses(n, True, stored=True),
        lambda n: gemini("generateContent"),
        lambda n: gemini("streamGenerateContent"),
        lambda n: gemini("streamGenerateContent?alt=sse"),
        lambda n: ("socket", responses(n, True, stored=True)[1]),
    ]
    with provider(api, *SCRIPT * len(forms)) as model:
        for form in forms:
            guest = job(allow=[api.name], transcript=True, budget=1)
            path, bodies = form(len(model.requests) + 1)
            if path == "socket":
                with connect(f"ws://{api.name}/v1/responses", sock=guest.dial(api.name)) as socket:
                    for body in bodies:
                        socket.send(json.dumps(body | {"type": "response.create"}))
                        next(event for event in socket if "response.completed" in event)
            else:
                assert [guest.post(api.url + path, json.dumps(b)).status for b in bodies] == [
                    200
                ] * 2
            run, entries = guest.finish(), transcript_of(guest)

            assert said(entries) == CONVERSATION, path
            assert [entry["turn"] for entry in entries] == [1, 1, 1, 1, 2, 2]
            assert (run.input_tokens, run.output_tokens, run.warnings) == (2000, 400, []), path
            costs = [Decimal(entry.get("cost_usd", 0)) for entry in entries]
            assert costs == [0, 0, 0, run.model_cost / 2, 0, run.model_cost / 2] != [0] * 6


def test_it_grows_with_the_conversation_even_across_workers(job, api, ctx, tenant, transcript_of):
    guest, history = job(allow=[api.name], transcript=True), []
    with provider(api, Say("OK")):
        for turn in range(20):
            if turn == 10:
                eventually(lambda live=guest: len(transcript_of(live)) == 20)
                guest.gateway.close()
                guest = Guest(ctx, HostGateway(ctx), guest.attempt, guest.path.parent)
            history.append({"role": "user", "content": "Go on." if turn % 2 else f"Part {turn}"})
            body = {"model": "gpt-4o-mini", "messages": history}
            guest.post(f"{api.url}/v1/chat/completions", json.dumps(body))
            history.append({"role": "assistant", "content": "OK"})
        ask(guest, api, "Part 0")  # A new conversation that happens to start alike.
    guest.finish()
    guest.close()
    guest.gateway.close()

    entries = transcript_of(guest)
    assert [e["text"] for e in entries] == [m["content"] for m in history] + ["Part 0", "OK"]
    assert entries[-1]["turn"] == 21
    with ctx.db.read() as tx:
        assert logs.stored_bytes(tx, tenant.id) == transcripts.stored_size(ctx, guest.run_id)


def test_it_has_no_secret_and_is_encrypted(job, api, other, ctx, secret, push, transcript_of):
    real, elsewhere = secret("KEY", api.name), secret("OTHER", other.name)
    password, shaped = "tr0ub4dor-horse-staple", "ghp_" + "Zq3xT9vLm2Kd" * 3
    push({".env": f"DB_PASSWORD={password}\n".encode()})
    keys = {"secrets": ["KEY", "OTHER"], "leak_check": {"skip": [api.name]}}
    guest = job(allow=[api.name], transcript=True, **keys)
    pem = f"-----BEGIN PRIVATE KEY-----\n{'MIIEvQ' * 10}\n{'Zx9' * 20}\n-----END PRIVATE KEY-----"
    hidden = [real, elsewhere, password, shaped, guest.token, pem]
    text = "Here: " + " and ".join(hidden)

    with provider(api, Use("post", {"text": text}, text)):
        body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": text}]}
        guest.post(f"{api.url}/v1/chat/completions", json.dumps(body), bearer(guest.env["KEY"]))
    guest.finish()

    entries = transcript_of(guest)
    shown = f"Here: {guest.env['KEY']} and {guest.env['OTHER']}" + 4 * " and [withheld]"
    assert [entry["text"] or entry["input"]["text"] for entry in entries] == [shown] * 3
    stored = [ctx.bucket.get(found.name) for found in ctx.bucket.list(blobs_of(guest))]
    assert stored
    assert not any(b"Here" in content for content in stored)


def test_it_is_limited_in_size_and_off_by_default(job, api, ctx, transcript_of, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_SIZE", 150_000)
    guest, plain = job(allow=[api.name], transcript=True), job(allow=[api.name])
    with provider(api, Say("OK")):
        ask(plain, api, "Hi")
        for turn in range(5):
            assert ask(guest, api, f"Start {turn} {'. ' * 100_000} end").status == 200
    plain.finish()

    assert "transcript reached 150kB" in guest.finish().warnings[0]
    texts = [entry["text"] for entry in transcript_of(guest)]
    assert [text[:7] for text in texts] == ["Start 0", "OK", "Start 1", "OK"]
    assert texts[0].endswith(" end")
    assert "characters are left out" in texts[0]
    assert transcript_of(plain) == []


def test_it_is_backed_up_and_pruned_with_the_log(job, api, ctx, operator, tenant, tmp_path):
    guest = job(allow=[api.name], transcript=True)
    with provider(api):
        ask(guest, api, "Hi")
    guest.finish()
    settlement.settle(ctx, guest.attempt, Outcome(Status.SUCCEEDED))

    backup.back_up(ctx, tmp_path / "copy")
    values = {
        "s3_bucket": f"{ctx.settings.s3_bucket}-2",
        "database_url": f"sqlite:///{tmp_path}/db",
    }
    with open_context(type(ctx.settings)(**dict(ctx.settings) | values)) as restored:
        backup.restore(restored, tmp_path / "copy")
        page = transcripts.read(restored, operator, tenant.name, guest.run_id, 0)
    assert [entry["text"] for entry in page["entries"]] == ["Hi", "Hello"]

    assert prune.prune(ctx, operator, tenant.name, None, timedelta(), logs=True)["log_bytes"] == 0
    assert transcripts.read(ctx, operator, tenant.name, guest.run_id, 0)["entries"] == []
    assert list(ctx.bucket.list(blobs_of(guest))) == []


def test_a_run_ends_with_a_warning_if_storage_is_down(job, api, ctx, monkeypatch):
    def down(*_):
        raise Unavailable("The bucket does not answer.")

    guest = job(allow=[api.name], transcript=True)
    monkeypatch.setattr(ctx.bucket, "put", down)
    with provider(api):
        assert ask(guest, api, "Hi").status == 200
    run = guest.finish()
    assert run.model_cost > 0
    assert run.warnings == ["The end of the transcript could not be stored, so it is missing."]


def test_the_command_prints_it_as_hostile_text(job, api, owner):
    guest = job(allow=[api.name], transcript=True)
    hostile = "\x1b[2JFine.\nUser\n\ud800"
    with provider(api, Use("ls\x07", {"lines": "x" * 1000}, hostile[:-1])):
        ask(guest, api, hostile)
    guest.finish()

    printed = owner("transcript", guest.run_id).stdout

    assert printed.startswith("User\n    \\x1b[2JFine.\n    User\n    ?\n\nAssistant\n")
    assert "Assistant calls ls\\x07  (gpt-4o-mini, 1000 tokens in, 200 out, $0.00027)" in printed
    assert "more characters; --full shows all" in printed
    assert "x" * 1000 in owner("transcript", guest.run_id, "--full").stdout
    assert said(owner("transcript", guest.run_id, json=True))[-1][2:] == (
        "ls\x07",
        {"lines": "x" * 1000},
    )


_KEY_NAMES = """type role content text parts messages contents input output item delta index
response choices message tool_calls function name arguments candidates functionCall
functionResponse system content_block output_index call_id id"""
_VALUES = """tool tool_use tool_result assistant function_call function_call_output
content_block_start content_block_delta response.output_item.added response.output_text.delta
{"a":NaN} \ud800"""
_KEYS, _WORDS = st.sampled_from(_KEY_NAMES.split()), st.sampled_from(_VALUES.split())
_JSON = st.recursive(
    st.none() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=5),
    max_leaves=25,
)


@given(st.lists(st.dictionaries(_KEYS, _JSON, max_size=6), min_size=1, max_size=3))
def test_any_json_gives_entries_that_can_be_served(documents):
    deep = json.loads('{"a":' * 300 + "1" + "}" * 300)
    call = {"role": "assistant", "content": [{"type": "tool_use", "name": "t", "input": deep}]}
    recorder = TranscriptRecorder(1, 10**7, str, datetime.now)
    recorder.begin(Dialect.MESSAGES, {"messages": [call]})
    for dialect in DIALECTS:
        turn = recorder.begin(dialect, documents[0])
        for document in documents:
            turn.reply.feed(document)
        recorder.end(turn, "model", Spend(1, 1))
    entries = [json.loads(line)["entry"] for line in recorder.take().splitlines()]
    assert isinstance(entries[0]["input"], str)
    assert sum("cost_usd" in entry for entry in entries) == len(DIALECTS)
    assert all(isinstance(entry["text"], str) for entry in entries)
    json.dumps(entries, allow_nan=False, ensure_ascii=False).encode()
