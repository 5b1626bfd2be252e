"""Monthly budgets, the list of calls, and routes that cannot be metered."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from midwatch.gateway.messages import Refusal
from midwatch.model.llm.budgets import MAX_LIMITED_CALLS
from midwatch.model.llm.unmetered import opens_unmetered
from midwatch.model.network.rules import parse_rule
from midwatch.records import model_calls, notifications
from midwatch.service.billing import model_spend
from midwatch.service.notifications import channels
from tests.secrets.harness import reply
from tests.secrets.providers import INPUT, OUTPUT
from tests.secrets.test_metering import (
    ANTHROPIC,
    CHAT,
    MINI,
    MINI_COST,
    OPENAI,
    refusal,
    serve,
    start,
)
from tests.support.postgres import on_both_databases

__all__ = ["start"]

GEMINI = "https://generativelanguage.googleapis.com/v1beta"
BATCHES = f"{OPENAI}/batches"


def flood(harness, jobs, calls_each):
    async def all_at_once():
        calls = [job.fetch(CHAT, body=MINI) for job in jobs for _ in range(calls_each)]
        return await asyncio.gather(*calls, return_exceptions=True)

    return harness.wait(all_at_once())


def listed(job):
    harness = job.harness
    arguments = harness.ctx, harness.operator, harness.tenant.name, job.run.id
    return model_spend.calls(*arguments, 0, 100)["items"]


@on_both_databases
def test_concurrent_runs_together_overshoot_the_month_by_no_more_than_one_run_can(harness, start):
    jobs = [start(monthly_budget="0.00001") for _ in range(4)]
    all_in = asyncio.Barrier(MAX_LIMITED_CALLS)

    async def together(request):
        await all_in.wait()
        return serve(request)

    for job in jobs:
        job.server = together
    refused = [answer for answer in flood(harness, jobs, 8) if isinstance(answer, Refusal)]

    assert sum(job.run.model_cost for job in jobs) == MAX_LIMITED_CALLS * MINI_COST
    assert [(r.status, r.reason) for r in refused] == [(402, "budget")] * (32 - MAX_LIMITED_CALLS)
    assert "raise `monthly_budget`" in refused[0].message


def test_once_a_calls_cost_is_known_concurrent_runs_stop_at_the_budget(harness, start):
    start()(CHAT, body=MINI)  # What the task spent before it had the key counts too.
    jobs = [start(monthly_budget=MINI_COST * 6) for _ in range(4)]

    flood(harness, jobs, 5)

    assert sum(job.run.model_cost for job in jobs) == 5 * MINI_COST


def test_a_monthly_budget_starts_again_in_the_next_month(harness, start, ctx):
    now = [datetime(2027, 1, 31, 23, 59, tzinfo=UTC)]
    ctx.now = lambda: now[0]
    job = start(monthly_budget=MINI_COST)
    job(CHAT, body=MINI)
    with pytest.raises(Refusal, match="wait until 2027-02-01"):
        job(CHAT, body=MINI)
    assert "monthly budget" in model_spend.over_budget(ctx, job.attempt)

    now[0] = datetime(2027, 2, 1, tzinfo=UTC)
    assert job(CHAT, body=MINI).first == 200


def test_a_failed_call_holds_no_part_of_the_month(harness, start):
    job = start(monthly_budget=1)
    job.server = lambda request: reply({"error": "slow down"}, 429)
    answers = flood(harness, [job], 2 * MAX_LIMITED_CALLS)
    harness.wait(job.credentials.close())
    assert {answer.first for answer in answers} == {429}
    with harness.ctx.db.read() as tx:
        assert model_calls.find(tx, run_id=job.run.id) is None


def test_calls_lists_each_call_and_those_that_a_killed_worker_lost(harness, start, owner):
    job, asked = start(budget=1), asyncio.Event()
    job(CHAT, body=MINI)
    job.server = lambda request: reply({})
    job(CHAT, body=MINI)

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    async def leave_one_open():
        waiting = asyncio.create_task(job.fetch(CHAT, body=MINI))
        await asked.wait()
        return waiting

    job.server = never
    waiting = harness.wait(leave_one_open())
    assert len(listed(job)) == 2
    type(job)(harness, job.attempt)  # The next worker takes the attempt over.

    first, *_ = calls = owner("calls", job.run.id, json=True)
    assert first | {"time": None} == {
        "time": None,
        "host": "api.openai.com",
        "model": "gpt-4o-mini",
        "input_tokens": INPUT,
        "output_tokens": OUTPUT,
        "cost_usd": "0.00027",
        "basis": "reported",
        "attempt": 1,
    }
    assert [call["basis"] for call in calls] == ["reported", "estimated", "lost"]
    assert "its cost is not counted" in job.run.warnings[-1]
    assert f"${job.run.model_cost.normalize()}" in owner("calls", job.run.id).stdout.split("\n")[-2]
    waiting.cancel()


def test_calls_past_the_limit_are_added_to_the_last_one(start, monkeypatch):
    monkeypatch.setattr(model_spend, "MAX_LISTED_CALLS", 2)
    for job in (start(), start(budget=1)):
        for _ in range(5):
            job(CHAT, body=MINI)
        assert [Decimal(call["cost_usd"]) / MINI_COST for call in listed(job)] == [1, 4]


def test_an_unmetered_route_is_refused_or_reported(harness, start, ctx, operator, tenant):
    channels.add(ctx, operator, tenant.name, "ops", "jsons://ops.test/")
    socket = {"Upgrade": "websocket"}
    paid = [
        (BATCHES, {}, MINI),
        (f"{OPENAI}/audio/speech", {}, MINI),
        (f"{OPENAI}/batches/%2e%2e/files", {}, MINI),
        (f"{OPENAI}/realtime?model=gpt-realtime", socket, None),
        ("https://api.anthropic.com/v1/messages/batches", {}, MINI),
        (f"{GEMINI}/models/veo-3:predictLongRunning", {}, MINI),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/model/claude/invoke", {}, MINI),
        ("https://api.replicate.com/v1/deployments/acme/painter/predictions", {}, {"input": {}}),
    ]
    free = [
        (f"{OPENAI}/models", {}, None),
        (f"{BATCHES}/batch_1", {}, None),
        (f"{BATCHES}/batch_1/cancel", {}, {}),
        (f"{OPENAI}/files", {}, "a file"),
        ("https://api.anthropic.com/v1/messages/count_tokens", {}, MINI),
        ("https://api.anthropic.com/api/event_logging/batch", {}, {}),
        ("https://shop.test/v1/batches", {}, MINI),
    ]

    def pending():
        with ctx.db.read() as tx:
            return notifications.where(tx, notifications.outbox.c.kind == "unmetered")

    for keys in ({"unmetered": "refuse"}, {"monthly_budget": 5}):
        strict = start(**keys)
        strict.server = lambda request: reply(b"ok")
        for url, headers, body in paid:
            strict.key = headers
            assert refusal(strict, url, body) == (403, "unmetered"), url
        assert strict.sent == []
        assert [strict(*request).first for request in free] == [200] * len(free)
        assert strict.run.warnings == []

    for keys, notified in (({}, 0), ({"budget": 5}, 1)):
        released = start(**keys)
        released.server = lambda request: reply(b"ok")
        for name in ("ftjob-Ab12", "ftjob-Cd34"):
            assert released(f"{OPENAI}/fine_tuning/jobs/{name}/resume", body={}).first == 200
        [warning] = released.run.warnings
        assert "POST api.openai.com/v1/fine_tuning/jobs/*/resume" in warning
        assert "`unmetered: refuse`" in warning
        assert len(pending()) == notified

    harness.set("OPENAI_API_KEY", "sk-operators", shared=True, any_route=True)
    assert refusal(start("OPENAI_API_KEY"), BATCHES, MINI) == (403, "shared_route")


def test_a_hosted_tool_with_no_known_fee_is_unmetered(harness, start):
    def tools(*kinds, **more):
        return MINI | {"tools": [{"type": kind, **more} for kind in kinds]}

    responses, messages = f"{OPENAI}/responses", f"{ANTHROPIC}/messages"
    gemini, xai = f"{GEMINI}/models/gemini-2.5-flash:generateContent", "https://api.x.ai/v1"
    paid = [
        (responses, tools("function", "code_interpreter")),
        (responses, tools("image_generation")),
        (responses, tools("shell", environment={"type": "container_auto"})),
        (responses, tools("invented_tomorrow")),
        (responses, MINI | {"input": [tools("code_interpreter")]}),
        (CHAT, MINI | {"web_search_options": {}}),
        (CHAT, MINI | {"model": "gpt-5-search-api"}),
        (messages, tools("code_execution_20250825")),
        (gemini, {"tools": {"googleMaps": {}}}),
        (f"{xai}/responses", tools("web_search")),
    ]
    counted = [
        (responses, tools("function", "custom", "shell", "web_search_preview_2025_03_11")),
        (messages, tools(None, "bash_20250124", "web_search_20250305", "web_fetch_20250910")),
        (f"{messages}/count_tokens", tools("code_execution_20250825")),
        (gemini, {"tools": [{"googleSearch": {}}, {"function_declarations": []}]}),
        ("https://openrouter.ai/api/v1/chat/completions", MINI | {"web_search_options": {}}),
    ]
    hosts = sorted({url.split("/")[2] for url, _ in paid + counted})
    harness.set("SHARED", "sk-operators", hosts=hosts, shared=True)

    for strict in (start(unmetered="refuse"), start("SHARED")):
        strict.server = lambda request: reply({})
        for url, body in paid:
            assert refusal(strict, url, body) == (403, "unmetered_tool"), body
        assert strict.sent == []
        assert [strict(url, strict.key, body).first for url, body in counted] == [200] * 5

    stored = MINI | {"prompt": {"id": "pmpt_1"}}
    assert refusal(start(unmetered="refuse"), responses, stored) == (403, "unmetered_tool")

    released = start(budget=1)
    assert released(responses, body=tools("code_interpreter")).first == 200
    assert "tool code_interpreter at api.openai.com, which is not met" in released.run.warnings[0]


def test_a_request_cannot_have_the_usage_left_out_of_geminis_reply(start):
    job, url = start(budget=1), f"{GEMINI}/models/gemini-2.5-flash:generateContent"
    job.server = lambda request: reply({})

    for query in ("fields=candidates", "alt=sse&%24fields=candidates", "alt=proto"):
        assert refusal(job, f"{url}?{query}", {"contents": []}) == (400, "unmeterable")
    assert job(f"{url}?%24alt=json%3Benum-encoding%3Dint", body={"contents": []}).first == 200
    job.key = {"X-Goog-FieldMask": "candidates"}
    assert refusal(job, url, {"contents": []}) == (400, "unmeterable")


def test_which_rules_open_an_unmetered_route():
    for line in (
        "*",
        "*.openai.com",
        "api.anthropic.com",
        "tcp://api.openai.com:443",
        "POST https://api.openai.com/v1/**",
        "GET https://api.openai.com/**",
        "GET https://api.openai.com/v1/realtime",
        f"POST {BATCHES}",
        f"{GEMINI}/models/*",
    ):
        assert opens_unmetered(parse_rule(line)), line
    for line in (
        "api.github.com",
        f"POST {CHAT}",
        f"{OPENAI}/responses",
        f"GET {OPENAI}/models",
        f"POST {GEMINI}/models/*:generateContent",
        f"{GEMINI}/models/*:generateContent",
    ):
        assert not opens_unmetered(parse_rule(line)), line


def test_apply_and_the_review_point_to_the_key(owner):
    tasks = {
        "open": "allow: [api.openai.com], budget: 1",
        "strict": "allow: [api.openai.com], budget: 1, unmetered: refuse",
        "monthly": "allow: [api.openai.com], monthly_budget: 40",
        "narrow": f"allow: ['POST {CHAT}'], budget: 1",
    }
    lines = (f"  {name}: {{command: 'true', {keys}}}\n" for name, keys in tasks.items())
    (owner.folder / "midwatch.yaml").write_text("tasks:\n" + "".join(lines))

    applied = owner("apply", json=True)

    assert [t["name"] for t in applied if "`unmetered: refuse`" in str(t["warnings"])] == ["open"]
    words = {name: str(owner.client.reviews.get(name)["permissions"]) for name in tasks}
    assert [name for name in tasks if "`unmetered: refuse`" in words[name]] == ["open"]
    assert "May spend $40 a month" in words["monthly"]
