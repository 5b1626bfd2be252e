"""Replies as OpenAI, Anthropic and Replicate document them. Each call uses the same tokens."""

import json

INPUT, OUTPUT = 1000, 200


def events(*documents):
    """Server-sent events. Those with a type are named for it."""
    lines = (
        (f"event: {d['type']}\n" if "type" in d else "") + f"data: {json.dumps(d)}\n\n"
        for d in documents
    )
    return [line.encode() for line in lines]


def chat(asked, message=None):
    start = {"id": "chatcmpl-1", "created": 1, "model": asked["model"]}
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    if not asked.get("stream"):
        message = {"role": "assistant", **(message or {"content": "Hello"})}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {**start, "object": "chat.completion", "choices": [choice], "usage": usage}
    start["object"] = "chat.completion.chunk"
    chunks = [{**start, "choices": [{"index": 0, "delta": {"content": t}}]} for t in ("Hel", "lo")]
    if asked.get("stream_options", {}).get("include_usage"):
        chunks.append({**start, "choices": [], "usage": usage})
    return [*events(*chunks), b"data: [DONE]\n\n"]


def response(asked):
    text = {"type": "output_text", "text": "Hello", "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "content": [text]}
    start = {"id": "resp_1", "object": "response", "model": asked["model"], "output": []}
    whole = {**start, "output": [item], "usage": {"input_tokens": INPUT, "output_tokens": OUTPUT}}
    if not asked.get("stream"):
        return whole
    return events(
        {"type": "response.created", "response": {**start, "usage": None}},
        {"type": "response.output_text.delta", "delta": "Hello"},
        {"type": "response.completed", "response": whole},
    )


def message(asked):
    """Of its input, 300 tokens are written to the cache and 600 read from it."""
    start = {"id": "msg_1", "type": "message", "role": "assistant", "model": asked["model"]}
    usage = {
        "input_tokens": 100,
        "cache_creation_input_tokens": 300,
        "cache_read_input_tokens": 600,
    }
    if not asked.get("stream"):
        content = [{"type": "text", "text": "Hello"}]
        return {**start, "content": content, "usage": {**usage, "output_tokens": OUTPUT}}
    opening = {**start, "content": [], "usage": {**usage, "output_tokens": 1}}
    return events(
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "text_delta", "text": "Hello"},
        },
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 50}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": OUTPUT, "input_tokens": None},
        },
        {"type": "message_stop"},
    )


def prediction(status, name="p1"):
    ended = {"output": "Hello", "metrics": {"predict_time": 2.5}} if status == "succeeded" else {}
    start = {"id": name, "model": "acme/painter", "version": "v", "input": {}, "status": status}
    return start | ended


def answer(target, body):
    """A JSON document, or a list of events."""
    path = target.partition("?")[0]
    if "/predictions" in path:
        return prediction("starting" if path.endswith("/predictions") else "succeeded")
    kinds = {"completions": chat, "responses": response, "messages": message}
    return kinds[path.rstrip("/").rpartition("/")[2]](json.loads(body))
