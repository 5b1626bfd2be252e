"""A scripted model provider on loopback, for real agents and SDKs.

It speaks Anthropic's messages, OpenAI's chat and Responses (also over a WebSocket), and Gemini,
each streamed or not:

    with provider(upstreams.host(), Use("Bash", {"command": "ls"}), Say("Done.")) as model:
        ...
    assert model.input_tokens == record["usage"]["input_tokens"]
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

from tests.support.serving import serving

INPUT, OUTPUT = 1000, 200  # The tokens of every answer.


@dataclass
class Say:
    text: str


@dataclass
class Use:
    tool: str
    input: dict
    text: str = ""  # Said before the call.
    namespace: str | None = None  # Codex groups the tools of an MCP server in one.


@dataclass
class Asked:
    transport: str  # http or websocket
    path: str
    headers: dict
    body: dict


@dataclass
class Provider:
    """Answers with the next step of `script`, and repeats the last one at its end.

    A step is a `Say`, a `Use`, or a function from the request's body to one. A request for which
    `aside(body)` is true, such as an agent's call for a title, gets "OK" and takes no step.
    """

    script: list
    aside: object = lambda body: False
    requests: list[Asked] = field(default_factory=list)
    other_requests: list[str] = field(default_factory=list)  # Each got a 404.
    input_tokens: int = 0
    output_tokens: int = 0
    _steps: count = field(default_factory=count)
    _ids: count = field(default_factory=lambda: count(1))

    @property
    def app(self):
        methods = ["GET", "POST", "PUT", "DELETE"]
        routes = [Route("/{path:path}", self._http, methods=methods)]
        return Starlette(routes=[*routes, WebSocketRoute("/v1/responses", self._websocket)])

    async def _http(self, request):
        path = request.url.path
        render = next((f for ending, f in _FORMATS.items() if path.endswith(ending)), None)
        if request.method != "POST" or render is None:
            self.other_requests.append(f"{request.method} {path}")
            return JSONResponse({"error": {"message": "There is no such route."}}, 404)
        body = await request.json()
        whole, events = self._answer(render, Asked("http", path, dict(request.headers), body))
        if path.endswith(":streamGenerateContent") and "alt=sse" not in request.url.query:
            return JSONResponse(events)
        if not (body.get("stream") or path.endswith(":streamGenerateContent")):
            return JSONResponse(whole)
        lines = [_event(event) for event in events] + ["data: [DONE]\n\n"] * (render is _chat)
        return StreamingResponse(iter(lines), media_type="text/event-stream")

    async def _websocket(self, socket):
        await socket.accept()
        async for body in socket.iter_json():
            asked = Asked("websocket", socket.url.path, dict(socket.headers), body)
            lane = {"stream_id": body["stream_id"]} if "stream_id" in body else {}
            for event in self._answer(_responses, asked)[1]:
                await socket.send_json(event | lane)

    def _answer(self, render, asked):
        self.requests.append(asked)
        body, step = asked.body, None
        if body.get("generate") is not False:  # Codex warms its socket up with such a request.
            self.input_tokens += INPUT
            self.output_tokens += OUTPUT
            step = Say("OK") if self.aside(body) else self._next_step()
        model = body.get("model") or asked.path.rpartition("/")[2].partition(":")[0]
        return render(body, model, step(body) if callable(step) else step, next(self._ids))

    def _next_step(self):
        return self.script[min(next(self._steps), len(self.script) - 1)]


@contextmanager
def provider(host, *script, **options):
    """Serves a `Provider` on port 443 of one of the `upstreams`."""
    scripted = Provider(list(script or [Say("Hello")]), **options)
    with serving(scripted.app, websockets=True) as url:
        host.forward(urlsplit(url).port)
        yield scripted


def _event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def _messages(body, model, step, number):
    blocks = [({"type": "text", "text": step.text}, {"text": ""}, step.text)] * bool(step.text)
    if isinstance(step, Use):
        use = {"type": "tool_use", "id": f"toolu_{number}", "name": step.tool, "input": step.input}
        blocks.append((use, {"input": {}}, json.dumps(step.input)))
    stop = {"stop_reason": "tool_use" if isinstance(step, Use) else "end_turn"}
    start = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT}
    opening = start | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}]
    for index, (block, blank, text) in enumerate(blocks):
        kind, key = ("text", "text") if "text" in block else ("input_json", "partial_json")
        deltas = [{"type": f"{kind}_delta", key: part} for part in _halves(text)]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | blank},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    events += [
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT}},
        {"type": "message_stop"},
    ]
    return start | stop | {"content": [block for block, *_ in blocks], "usage": usage}, events


def _responses(body, model, step, number):
    items = []
    if step and step.text:
        text = {"type": "output_text", "text": step.text, "annotations": []}
        message = {"type": "message", "role": "assistant", "content": [text]}
        items.append(message | {"id": f"msg_{number}", "status": "completed"})
    if isinstance(step, Use):
        call = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
        call |= {"namespace": step.namespace} if step.namespace else {}
        items.append(call | {"name": step.tool, "arguments": json.dumps(step.input)})
    sent, generated = (INPUT, OUTPUT) if step else (0, 0)
    usage = {"input_tokens": sent, "output_tokens": generated, "total_tokens": sent + generated}
    start = {"id": f"resp_{number}", "object": "response", "model": model, "output": []}
    whole = start | {"status": "completed", "output": items, "usage": usage}
    events = [{"type": "response.created", "response": start | {"status": "in_progress"}}]
    for index, item in enumerate(items):
        at, is_text = {"output_index": index}, item["type"] == "message"
        blank = {"content": []} if is_text else {"arguments": ""}
        kind = "output_text" if is_text else "function_call_arguments"
        delta = {"type": f"response.{kind}.delta", "item_id": item["id"], "content_index": 0, **at}
        events += [
            {"type": "response.output_item.added", **at, "item": item | blank},
            *(delta | {"delta": p} for p in _halves(step.text if is_text else item["arguments"])),
            {"type": "response.output_item.done", **at, "item": item},
        ]
    return whole, [*events, {"type": "response.completed", "response": whole}]


def _chat(body, model, step, number):
    message = {"role": "assistant", "content": step.text or None}
    deltas = [{"role": "assistant"}, *({"content": part} for part in _halves(step.text))]
    if isinstance(step, Use):
        call, arguments = {"id": f"call_{number}", "type": "function"}, json.dumps(step.input)
        message["tool_calls"] = [call | {"function": {"name": step.tool, "arguments": arguments}}]
        pieces = [call | {"function": {"name": step.tool, "arguments": ""}}]
        pieces += [{"function": {"arguments": part}} for part in _halves(arguments)]
        deltas += [{"tool_calls": [piece | {"index": 0}]} for piece in pieces]
    start = {"id": f"chatcmpl-{number}", "created": 1, "model": model}
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    end = {"index": 0, "finish_reason": "tool_calls" if isinstance(step, Use) else "stop"}
    choices = [*({"index": 0, "delta": delta} for delta in deltas), end | {"delta": {}}]
    chunks = [{"choices": [choice]} for choice in choices]
    if body.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    whole = {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
    return start | whole, [start | {"object": "chat.completion.chunk"} | c for c in chunks]


def _gemini(body, model, step, number):
    def reply(parts, *, last):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        usage = {"promptTokenCount": INPUT}
        if last:
            candidate["finishReason"] = "STOP"
            usage |= {"candidatesTokenCount": OUTPUT - 50, "thoughtsTokenCount": 50}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

    is_use = isinstance(step, Use)
    calls = [{"functionCall": {"name": step.tool, "args": step.input}}] if is_use else []
    parts = [*({"text": part} for part in _halves(step.text)), *calls]
    whole = reply([{"text": step.text}] * bool(step.text) + calls, last=True)
    return whole, [reply([part], last=n == len(parts)) for n, part in enumerate(parts, 1)]


_FORMATS = {
    "/v1/messages": _messages,
    "/responses": _responses,
    "/chat/completions": _chat,
    ":generateContent": _gemini,
    ":streamGenerateContent": _gemini,
}
