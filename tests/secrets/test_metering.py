import asyncio
import gzip
import json
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from midwatch.gateway.credentials import broker, call
from midwatch.gateway.messages import Refusal
from midwatch.model.llm.budgets import MAX_LIMITED_CALLS
from midwatch.service.tenants import accounts
from tests.secrets import providers
from tests.secrets.harness import reply
from tests.secrets.providers import INPUT, OUTPUT

# No request leaves these tests: the names only pick the provider's row in the table.
OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"
REPLICATE, LOCAL = "https://api.replicate.com/v1", "https://llm.test/v1"
CHAT = f"{OPENAI}/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
MINI = {"model": "gpt-4o-mini", "messages": HI}
MINI_COST = Decimal("0.00027")  # At $0.15 and $0.60 a million.
# $3 a million, $3.75 into the cache, $0.30 out of it, and $15 for output.
SONNET, SONNET_COST = {"model": "claude-sonnet-4-5", "messages": HI}, Decimal("0.004605")
STREAM = {"stream": True}
EVENTS = {"content_type": "text/event-stream"}


@pytest.fixture
def overrides():
    rates = {"costly-*": {"input_mtok": 400, "output_mtok": 1000}, "acme/*": {"second": "0.01"}}
    return {"model_prices": rates}


def serve(request):
    content = providers.answer(request.first, request.body)
    return reply(content, **EVENTS) if isinstance(content, list) else reply(content)


@pytest.fixture
def start(harness):
    def job(*names, **keys):
        started = harness.job(*names, **keys)
        started.server = serve
        started.key = {"Authorization": f"Bearer {started.env[names[0]]}"} if names else {}
        return started

    return job


def used(job):
    return job.run.input_tokens, job.run.output_tokens, job.run.model_cost


def refusal(job, url, body=None, **options):
    with pytest.raises(Refusal) as caught:
        job(url, job.key, body, **options)
    return caught.value.status, caught.value.reason


def test_each_dialect_is_metered_streamed_or_not(start):
    for url, asked, cost in [
        (CHAT, MINI, MINI_COST),
        (f"{OPENAI}//chat/completions/", MINI, MINI_COST),
        (f"{OPENAI}/responses", {"model": "gpt-4o-mini", "input": "Hi"}, MINI_COST),
        (f"{ANTHROPIC}/messages?beta=true", SONNET, SONNET_COST),
        (f"{LOCAL}/chat/completions", MINI, MINI_COST),
        (f"{LOCAL}/chat/completions", MINI | {"model": "costly-7b"}, Decimal("0.6")),
    ]:
        job = start()
        job(url, body=asked)
        assert used(job) == (INPUT, OUTPUT, cost), url
        job(url, body=asked | STREAM)
        assert used(job) == (2 * INPUT, 2 * OUTPUT, 2 * cost), url
        assert (job.run.shared_model_cost, job.run.warnings) == (0, [])


def test_a_stream_reads_as_the_job_asked_for_it(start):
    job = start()
    for asked in (MINI | STREAM, MINI | STREAM | {"stream_options": {"include_usage": True}}):
        assert job(CHAT, body=asked).body == b"".join(providers.chat(asked))
    assert used(job)[0] == 2 * INPUT


def test_a_compressed_stream_cut_anywhere_is_metered(start):
    def trickle(request):
        packed = gzip.compress(b"".join(providers.chat(request.json)).replace(b"\n", b"\r\n"))
        return reply([bytes([byte]) for byte in packed], content_encoding="gzip", **EVENTS)

    job = start()
    job.server = trickle
    assert job(CHAT, body=MINI | STREAM).body.endswith(b"[DONE]\r\n\r\n")
    assert used(job) == (INPUT, OUTPUT, MINI_COST)


def test_a_job_that_disconnects_is_charged_in_full(harness, start):
    job, asked, hung_up = start(), asyncio.Event(), asyncio.Event()

    async def slowly(request):
        async def pieces():
            first, *rest = providers.chat(request.json)
            yield first
            await hung_up.wait()
            for piece in [b": still here\n\n"] * 100 + rest:
                yield piece

        if request.json.get("stream"):
            return reply(pieces(), **EVENTS)
        asked.set()
        await hung_up.wait()
        return serve(request)

    async def hang_up():
        response = await job.open(CHAT, body=MINI | STREAM)
        assert b"Hel" in await anext(aiter(response.body))
        await response.aclose()
        waiting = asyncio.create_task(job.fetch(CHAT, body=MINI))
        await asked.wait()
        waiting.cancel()
        hung_up.set()
        await job.credentials.close()

    job.server = slowly
    harness.wait(hang_up())
    assert used(job) == (2 * INPUT, 2 * OUTPUT, 2 * MINI_COST)


def test_a_stream_that_never_ends_is_estimated(harness, start, monkeypatch):
    monkeypatch.setattr(broker, "_CLOSE_TIMEOUT", 0)
    job = start()

    async def stalled(request):
        yield b"".join(providers.message(request.json)[:3])
        await asyncio.Event().wait()

    async def outlast():
        response = await job.open(f"{ANTHROPIC}/messages", body=SONNET | STREAM)
        await anext(aiter(response.body))
        await job.credentials.close()

    job.server = lambda request: reply(stalled(request), **EVENTS)
    harness.wait(outlast())
    # The cached tokens keep their own rates, and "Hello" is estimated as two tokens.
    assert used(job) == (INPUT, 2, SONNET_COST - Decimal("0.000015") * (OUTPUT - 2))
    assert "estimate" in job.run.warnings[0]


def test_an_error_or_another_api_costs_nothing(start):
    job = start(budget=1)
    job.server = lambda request: reply({"error": "slow down"}, 429)
    assert job(CHAT, body=MINI).json == {"error": "slow down"}
    job.restrict(budget="0")
    job.server = lambda request: reply({"usage": {"input_tokens": 5, "output_tokens": 5}})
    assert job("https://forms.test/survey/responses", body={"answer": 1}).first == 200
    assert used(job) == (0, 0, 0)
    assert refusal(job, CHAT, MINI) == (402, "budget")


def test_absurd_counts_cannot_break_the_record(start):
    job = start()
    for usage in ({"prompt_tokens": 10**30, "completion_tokens": 1}, {"prompt_tokens": -5}, "x"):
        job.server = lambda request, usage=usage: reply({"usage": usage, "model": ["\0"]})
        assert job(f"{LOCAL}/chat/completions", body=MINI).first == 200
    assert (job.run.input_tokens // 10**9, int(job.run.model_cost)) == (1, 1000)


def test_the_budget_stops_calls_and_outlives_the_worker(harness, start):
    job = start(budget=MINI_COST * 2)
    job(CHAT, body=MINI)
    job(CHAT, body=MINI | STREAM)
    assert refusal(job, CHAT, MINI) == (402, "budget")

    restarted = type(job)(harness, job.attempt)
    with pytest.raises(Refusal, match=r"has spent \$0.00054 on models"):
        restarted(CHAT, body=MINI)
    assert len(job.sent) == 2


def test_parallel_calls_overshoot_by_no_more_than_is_stated(harness, start):
    job, all_in = start(budget="0.00001"), asyncio.Barrier(MAX_LIMITED_CALLS)

    async def together(request):
        await all_in.wait()
        return serve(request)

    async def flood():
        calls = [job.fetch(CHAT, body=MINI) for _ in range(30)]
        return await asyncio.gather(*calls, return_exceptions=True)

    job.server = together
    refused = [answer.status for answer in harness.wait(flood()) if isinstance(answer, Refusal)]
    assert refused == [402] * (30 - MAX_LIMITED_CALLS)
    assert job.run.model_cost == MAX_LIMITED_CALLS * MINI_COST


def test_what_cannot_be_priced_is_counted_but_refused_under_a_limit(start):
    url, asked = f"{LOCAL}/chat/completions", MINI | {"model": "home-made"}
    free, held = start(), start(budget=5)

    free(url, body=asked)

    assert used(free) == (INPUT, OUTPUT, 0)
    assert "No price is known for the model 'home-made'" in free.run.warnings[0]
    assert refusal(held, url, asked) == (402, "no_price")
    assert refusal(held, CHAT, "not json") == (400, "unmeterable")
    assert refusal(held, f"{OPENAI}/responses", MINI | {"background": True}) == (400, "unmeterable")


def test_a_prediction_is_charged_once_whether_or_not_the_job_asks(harness, start, monkeypatch):
    asking = start()
    asking(f"{REPLICATE}/models/acme/painter/predictions", body={"input": {}})
    assert asking.run.model_cost == 0
    for _ in range(2):
        assert asking(f"{REPLICATE}/predictions/p1").json["status"] == "succeeded"
        assert asking.run.model_cost == Decimal("0.025")

    monkeypatch.setattr(call, "_POLL_SECONDS", 0.01)
    harness.set("REPLICATE_API_TOKEN", "r8_real-token")
    silent = start("REPLICATE_API_TOKEN")
    silent(f"{REPLICATE}/predictions", silent.key, {"version": "v", "input": {}})
    harness.wait(silent.credentials.close())
    assert silent.run.model_cost == Decimal("0.025")
    assert silent.sent[-1].headers["authorization"] == "Bearer r8_real-token"


def test_the_tiers_spend_on_shared_keys_holds_across_runs(harness, start, ctx, operator):
    harness.set("OPENAI_API_KEY", "sk-operators", shared=True)
    small = accounts.create(ctx, operator, "small", "free")
    first, second = (start("OPENAI_API_KEY", tenant=small) for _ in range(2))
    expensive = MINI | {"model": "costly-7b"}

    first(CHAT, first.key, expensive)
    second(CHAT, second.key, expensive)

    assert first.sent[0].headers["authorization"] == "Bearer sk-operators"
    assert first.run.shared_model_cost == Decimal("0.6")
    assert refusal(first, CHAT, expensive) == (402, "shared_spend")
    other = start("OPENAI_API_KEY")
    assert other(CHAT, other.key, expensive).first == 200

    harness.set("OPENAI_API_KEY", "sk-my-own-key")
    other(CHAT, other.key, expensive)
    assert other.sent[-1].headers["authorization"] == "Bearer sk-my-own-key"
    assert (other.run.model_cost, other.run.shared_model_cost) == (Decimal("1.2"), Decimal("0.6"))


def test_a_shared_key_reaches_nothing_that_is_stored(harness, start):
    hosts = ["api.openai.com", "api.anthropic.com", "api.replicate.com", "llm.test"]
    harness.set("KEY", "sk-operators", hosts=hosts, shared=True)
    job, responses = start("KEY"), f"{OPENAI}/responses"
    file = {"file_id": "file-1", "type": "tool_use"}
    attached = [{"role": "user", "content": [{"type": "file", "file": file}]}]

    for url, body in [
        (f"{OPENAI}/files", None),
        (f"{LOCAL}/files", None),
        (CHAT, None),
        (f"{OPENAI}/responses/resp_9", None),
        (f"{OPENAI}/fine_tuning/jobs", MINI),
        (f"{OPENAI}/files/../chat/completions", MINI),
        (f"{OPENAI}/batches%3F/chat/completions", MINI),
        (f"{ANTHROPIC}/messages/batches", SONNET),
        (f"{REPLICATE}/predictions", None),
        (f"{REPLICATE}/predictions/p9", None),
        (f"{REPLICATE}/predictions", {"input": {"image": f"{REPLICATE}/files/f1"}}),
        (CHAT, MINI | {"messages": attached}),
        (f"{ANTHROPIC}/messages", SONNET | {"container": "container_1"}),
        (responses, MINI | {"previous_response_id": "resp_9"}),
        (responses, MINI | {"conversation": {"id": "conv_1"}}),
        (responses, MINI | {"prompt": {"id": "pmpt_1"}}),
        (responses, MINI | {"input": [{"id": "msg_9"}]}),
        (responses, MINI | {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
    ]:
        assert refusal(job, url, body) == (403, "shared_route"), (url, body)
    assert job.sent == []

    schema = {"properties": {"file_id": {"type": "string"}}}
    headers = job.key | {"OpenAI-Project": "other", "X-Note": job.env["KEY"]}
    job(CHAT, headers, MINI | {"tools": [{"function": {"parameters": schema}}]})
    assert job.sent[0].headers.keys() == {"host", "authorization", "x-note"}
    assert job.sent[0].headers["x-note"] == job.env["KEY"]
    own_tool = [{"role": "assistant", "content": [{"type": "tool_use", "input": file}]}]
    assert job(f"{ANTHROPIC}/messages", job.key, SONNET | {"messages": own_tool}).first == 200


def test_a_tenant_reaches_what_it_made_itself_under_a_shared_key(harness, start, ctx, operator):
    harness.set("KEY", "sk-operators", hosts=["api.openai.com", "api.replicate.com"], shared=True)
    maker, later = start("KEY"), start("KEY")
    stranger = start("KEY", tenant=accounts.create(ctx, operator, "other", "pro"))
    maker(f"{OPENAI}/responses", maker.key, MINI | STREAM)
    maker(f"{REPLICATE}/predictions", maker.key, {"input": {}})

    follow_up = MINI | {"previous_response_id": "resp_1", "input": [{"id": "msg_1"}]}
    for url, body in [(f"{OPENAI}/responses", follow_up), (f"{REPLICATE}/predictions/p1", None)]:
        assert later(url, later.key, body).first == 200
        assert refusal(stranger, url, body) == (403, "shared_route")


def test_an_operator_can_share_a_key_that_is_not_a_models(harness, start):
    harness.set("SEARCH", "search-key", hosts=["search.test"], shared=True, any_route=True)
    job = start("SEARCH")
    job.server = lambda request: reply(b"ok")
    job(f"https://search.test/find?key={job.env['SEARCH']}")
    assert job.sent[0].first == "/find?key=search-key"


def test_the_note_joins_each_kind_of_system_prompt(start, ctx):
    zone = "Pacific/Kiritimati"
    job, plain = start(guardrails={"prompt": True}, timezone=zone), start()
    days = {ctx.now().astimezone(ZoneInfo(zone)).date().isoformat()}
    terse = [{"type": "text", "text": "Be terse."}]

    job(CHAT, body=MINI)
    job(CHAT, body=MINI | {"messages": [{"role": "system", "content": "Be terse."}, *HI]})
    job(f"{ANTHROPIC}/messages", body=SONNET | {"system": terse})
    job(f"{OPENAI}/responses", body={"model": "gpt-4o-mini", "input": "Hi"})
    plain(CHAT, body=json.dumps(MINI, indent=3))

    days.add(ctx.now().astimezone(ZoneInfo(zone)).date().isoformat())
    bare, joined, blocks, responses = (request.json for request in job.sent)
    note = responses["instructions"]
    assert any(day in note for day in days)
    assert "existing one" in note
    assert bare["messages"] == [{"role": "system", "content": note}, *HI]
    assert joined["messages"] == [{"role": "system", "content": f"Be terse.\n\n{note}"}, *HI]
    assert blocks["system"] == [*terse, {"type": "text", "text": note}]
    assert plain.sent[0].body.decode() == json.dumps(MINI, indent=3)


def test_a_dense_request_is_unmeterable_but_a_dense_reply_is_charged(start):
    job = start(budget=1)
    assert refusal(job, CHAT, MINI | {"a": [{}] * 300_000}) == (400, "unmeterable")

    job.server = lambda request: reply({"logprobs": [{}] * 600_000} | providers.chat(MINI))
    job(CHAT, body=MINI | {"messages": [{"role": "user", "content": '"a\\",[{' * 300_000}]})
    assert used(job) == (INPUT, OUTPUT, MINI_COST)


@pytest.mark.parametrize(("limit", "cancelled"), [({"budget": 1}, True), ({}, False)])
def test_a_prediction_does_not_outlive_a_run_with_a_limit(
    harness, start, monkeypatch, limit, cancelled
):
    monkeypatch.setattr(broker, "_CLOSE_TIMEOUT", 0)
    harness.set("REPLICATE_API_TOKEN", "r8_real-token")
    job = start("REPLICATE_API_TOKEN", **limit)
    job.server = lambda request: reply(providers.prediction("processing"))
    job(f"{REPLICATE}/predictions", job.key, {"version": "v", "input": {}})

    harness.wait(job.credentials.close())

    assert (job.sent[-1].first == "/v1/predictions/p1/cancel") == cancelled
    assert job.sent[-1].headers["authorization"] == "Bearer r8_real-token"
    assert "not seen to end" in job.run.warnings[0]


def reporting(job, usage):
    job.server = lambda request: reply({"usage": usage})
    return job


def test_each_provider_is_counted_in_its_own_way(start):
    reasoning = {"prompt_tokens": 1000, "completion_tokens": 100}
    reasoning["completion_tokens_details"] = {"reasoning_tokens": 5000}
    top = {"input_tokens": 1000, "output_tokens": 100}
    answer = top | {"type": "message"}
    compaction = {"type": "compaction", "input_tokens": 100_000, "output_tokens": 1000}
    advice = top | {"type": "advisor_message", "model": "claude-opus-4-1"}
    stated = {"prompt_tokens": 1000, "completion_tokens": 100, "cost": 0.125}
    own_key = stated | {"is_byok": True, "cost_details": {"upstream_inference_cost": 1}}
    messages, router = f"{ANTHROPIC}/messages", "https://openrouter.ai/api/v1/chat/completions"
    sonnet = SONNET["model"]

    for url, model, usage, expected in [
        ("https://api.x.ai/v1/chat/completions", "grok-4", reasoning, (1000, 5100, "0.0795")),
        (messages, sonnet, top | {"iterations": [answer]}, (1000, 100, "0.0045")),
        (messages, sonnet, top | {"iterations": [answer, answer]}, (2000, 200, "0.009")),
        (messages, sonnet, top | {"iterations": [compaction, answer]}, (101_000, 1100, "0.3195")),
        (messages, sonnet, top | {"iterations": [compaction]}, (101_000, 1100, "0.3195")),
        (messages, sonnet, top | {"iterations": [answer, advice]}, (2000, 200, "0.027")),
        (router, "acme-labs/brand-new", stated, (1000, 100, "0.125")),
        (router, "openai/gpt-4o-mini", own_key, (1000, 100, "1.125")),
        (f"{LOCAL}/chat/completions", "gpt-4o-mini", stated, (1000, 100, "0.00021")),
    ]:
        job = reporting(start(budget=5), usage)
        job(url, body={"model": model, "messages": HI})
        assert used(job) == (*expected[:2], Decimal(expected[2])), (url, usage)
        assert job.run.warnings == []


def test_a_hosted_tool_is_charged_or_else_reported(start):
    tokens = {"input_tokens": 1000, "output_tokens": 0}
    search = {"type": "web_search_call", "action": {"type": "search"}}
    items = [search, search | {"action": {"type": "open_page"}}, {"type": "file_search_call"}]
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    end = {"type": "response.completed", "response": {"output": items, "usage": tokens}}
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in (*done, end)).encode()
    grounded = {
        "candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}],
        "usageMetadata": {"promptTokenCount": 1000},
        "modelVersion": "gemini-2.5-flash",
    }
    gemini = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash"
    searched = {"usage": tokens | {"server_tool_use": {"web_search_requests": 2}}}
    painted = {"output": [{"type": "image_generation_call"}], "usage": tokens}

    for url, model, answer, cost in [
        (f"{OPENAI}/responses", "gpt-5", reply(stream, **EVENTS), "0.01375"),
        (f"{gemini}:generateContent", None, reply(grounded), "0.0353"),
        (f"{ANTHROPIC}/messages", SONNET["model"], reply(searched), "0.023"),
        # The list has no such fee for these models, so the provider's highest counts.
        (f"{OPENAI}/responses", "o3-mini", reply(stream, **EVENTS), "0.0136"),
        (f"{ANTHROPIC}/messages", "claude-3-haiku", reply(searched), "0.02025"),
        (f"{ANTHROPIC}/messages", "costly-1", reply(searched), "0.42"),
        (f"{OPENAI}/responses", "gpt-5", reply(painted), "0.00125"),
    ]:
        job = start(budget=1)
        job.server = lambda request, answer=answer: answer
        job(url, body={"model": model})
        assert job.run.model_cost == Decimal(cost), url
        assert len(job.run.warnings) == (cost == "0.00125")
    assert "its own tool image_generation, whose fee is not known" in job.run.warnings[0]


def test_a_model_newer_than_the_price_list_counts_at_the_dearest_rate(start):
    job = reporting(start(budget="0.01"), {"input_tokens": 1000, "output_tokens": 100})
    newest = SONNET | {"model": "claude-unheard-of-9"}

    assert job(f"{ANTHROPIC}/messages", body=newest).first == 200

    assert job.run.model_cost == Decimal("0.0225")  # At Claude Opus 4.1's $15 and $75 a million.
    assert "highest rate that is known for api.anthropic.com" in job.run.warnings[0]
    assert refusal(job, f"{ANTHROPIC}/messages", newest) == (402, "budget")
    picture = {"model": "painter-9", "prompt": "A cat"}
    assert refusal(start(budget=1), f"{OPENAI}/images/generations", picture) == (402, "no_price")


def test_together_works_at_both_of_its_hosts(harness, start):
    harness.set("TOGETHER_API_KEY", "together-operators", shared=True)
    job, asked = start("TOGETHER_API_KEY"), MINI | {"model": "moonshotai/Kimi-K3"}
    for host in ("api.together.xyz", "api.together.ai"):
        assert job(f"https://{host}/v1/chat/completions", job.key, asked).first == 200
        assert job.sent[-1].headers["authorization"] == "Bearer together-operators"
    assert (job.run.model_cost, job.run.warnings) == (2 * Decimal("0.006"), [])


def test_a_shared_key_takes_items_with_ids_of_their_own_but_looks_none_up(harness, start):
    harness.set("OPENAI_API_KEY", "sk-operators", shared=True)
    job, url = start("OPENAI_API_KEY"), f"{OPENAI}/responses"
    job(url, job.key, MINI)  # The tenant now owns msg_1.
    items = [
        {"type": "message", "id": "msg_made-up", "role": "user", "content": "Hi"},
        {"type": "function_call_output", "id": "fco_9", "call_id": "c", "output": ""},
        {"type": "reasoning", "id": "rs_9", "summary": [], "encrypted_content": "gAAA"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": "Hello"},
    ]

    assert job(url, job.key, MINI | {"input": items}).first == 200

    assert [item.get("id") for item in job.sent[-1].json["input"]] == [None, None, None, "msg_1"]
    for stored in (
        {"type": "reasoning", "id": "rs_9", "summary": [], "content": []},
        {"type": "item_reference", "id": "msg_9", "content": "Hi"},
    ):
        assert refusal(job, url, MINI | {"input": [stored]}) == (403, "shared_route")


def test_a_shared_gemini_key_reaches_nothing_that_is_stored(harness, start):
    harness.set("GEMINI_API_KEY", "gemini-operators", shared=True)
    job = start("GEMINI_API_KEY")
    job.key = {"X-Goog-Api-Key": job.env["GEMINI_API_KEY"]}
    job.server = lambda request: reply({"usageMetadata": {"promptTokenCount": 1000}})
    model = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash"
    file = {"contents": [{"parts": [{"file_data": {"file_uri": "files/abc"}}]}]}

    job(f"{model}:generateContent", job.key, {"contents": [{"parts": [{"text": "Hi"}]}]})

    assert job.run.shared_model_cost == Decimal("0.0003")
    for method in ("generateContent", "countTokens"):
        for body in (file, {"contents": [], "cachedContent": "cachedContents/abc"}):
            assert refusal(job, f"{model}:{method}", body) == (403, "shared_route")
