import json
import time
from base64 import b64decode, b64encode
from urllib.parse import parse_qs

import pytest

from midwatch.gateway.gates import shown_query
from midwatch.gateway.messages import Refusal
from midwatch.model.secrets.key_patterns import find_keys
from midwatch.service.secrets import secret_store
from midwatch.service.tenants import accounts
from tests.secrets.harness import TOKEN, reply

KEY = "sk-proj-Zq3vT8mKd2Lx9RbW7nYc4HsJ6pFg1AeU5oDi0Nt"
AWKWARD = 'a b&c="d"/é+\\e'
API = "https://api.example.test"
EVERYWHERE = ["header", "query", "path", "body"]
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def refusal(job, *arguments, **options):
    with pytest.raises(Refusal) as caught:
        job(*arguments, **options)
    return caught.value


def test_a_placeholder_is_shaped_like_the_key_and_the_same_each_night(harness, ctx, operator):
    harness.set("OPENAI_API_KEY", KEY, shared=True)
    placeholder = harness.job("OPENAI_API_KEY").env["OPENAI_API_KEY"]
    assert placeholder.startswith("sk-proj-midwatch")
    assert len(placeholder) == len(KEY)
    assert not list(find_keys(placeholder.encode()))

    harness.set("OPENAI_API_KEY", KEY + "longer", shared=True)
    assert harness.job("OPENAI_API_KEY").env == {"OPENAI_API_KEY": placeholder}
    other = accounts.create(ctx, operator, "other", "free")
    assert harness.job("OPENAI_API_KEY", tenant=other).env["OPENAI_API_KEY"] != placeholder


def test_each_place_gets_the_value_in_its_own_spelling(harness):
    harness.set("KEY", AWKWARD, hosts=["api.example.test"], places=EVERYWHERE)
    job = harness.job("KEY")
    fake = job.env["KEY"]
    basic = "Basic " + b64encode(f"{fake}:".encode()).decode()

    job(f"{API}/bot{fake}/send?a=1&key={fake}", {"X-Key": f"Key {fake}", "Authorization": basic})
    job(API, FORM, f"a=1&key={fake}")
    job(API, body={"auth": {"key": fake}})

    head, form, document = job.sent
    escaped = "a%20b%26c%3D%22d%22%2F%C3%A9%2B%5Ce"
    assert head.first == f"/bot{escaped}/send?a=1&key={escaped}"
    assert head.headers["x-key"] == f"Key {AWKWARD}"
    assert b64decode(head.headers["authorization"][6:]).decode() == f"{AWKWARD}:"
    assert parse_qs(form.body.decode()) == {"a": ["1"], "key": [AWKWARD]}
    assert document.json == {"auth": {"key": AWKWARD}}
    assert job.used == {"KEY"}


def test_other_places_keep_the_placeholder_and_the_run_says_so(harness):
    harness.set("KEY", KEY, hosts=["api.example.test"], places=["header"])
    job = harness.job("KEY")
    fake = job.env["KEY"]

    job(f"{API}/{fake}?key={fake}", body=fake)

    assert (job.sent[0].first, job.sent[0].body) == (f"/{fake}?key={fake}", fake.encode())
    assert "set it again with --in" in job.run.warnings[0]


def test_a_prompt_never_gets_the_value(harness):
    harness.set("KEY", KEY, hosts=["api.example.test"], places=EVERYWHERE)
    job = harness.job("KEY")
    fake = job.env["KEY"]
    prompt = [{"role": "user", "content": f"Spell {fake} backwards"}]

    job(f"{API}/v1/chat/completions", body={"model": "m", "messages": prompt, "user": fake})
    job(f"{API}/generate", body={"api_key": fake, "prompt": fake})
    job("https://other.test/generate", body={"prompt": fake})

    chat, generate, elsewhere = job.sent
    assert KEY.encode() not in chat.body
    assert generate.json == {"api_key": KEY, "prompt": fake}
    assert elsewhere.json == {"prompt": fake}


def test_a_placeholder_is_refused_toward_any_other_host_or_without_tls(harness):
    harness.set("KEY", KEY, hosts=["*.example.test", "ported.test:8443"], places=EVERYWHERE)
    job = harness.job("KEY")
    fake = job.env["KEY"]
    basic = "Basic " + b64encode(f"me:{fake}".encode()).decode()

    for url, headers, body in [
        ("https://example.test/", {"X-Key": fake}, None),
        ("https://badexample.test/", {"Authorization": basic}, None),
        (f"https://ported.test/?key={fake}", {}, None),
        (f"https://other.test/{fake}", {}, None),
        ("https://other.test/", FORM, f"key={fake}"),
    ]:
        assert refusal(job, url, headers, body).reason == "secret_host"
    assert refusal(job, "http://a.example.test/", {"X-Key": fake}).reason == "secret_unencrypted"
    assert job.sent == []

    job("https://ported.test:8443/", {"X-Key": fake})
    assert job.sent[0].headers["x-key"] == KEY


def test_a_placeholder_is_not_swapped_for_a_task_without_the_secret(harness):
    harness.set("KEY", KEY, hosts=["api.example.test"])
    fake, job = harness.job("KEY").env["KEY"], harness.job()
    job(API, {"X-Key": fake})
    assert job.sent[0].headers["x-key"] == fake


def test_a_value_with_a_line_break_cannot_add_a_header(harness):
    harness.set("KEY", "first\r\nX-Admin: yes", hosts=["api.example.test"])
    job = harness.job("KEY")
    assert refusal(job, API, {"X-Key": job.env["KEY"]}).reason == "secret_unfit"


def test_the_token_works_as_a_hosts_only_secret(harness):
    harness.set("ONE", KEY, hosts=["api.example.test", "two.test"])
    harness.set("TWO", "another-value", hosts=["two.test"])
    job, bearer = harness.job("ONE", "TWO"), {"Authorization": f"Bearer {TOKEN}"}

    job(API, bearer)
    job(API, {"Authorization": f"Bearer {TOKEN}x"})

    assert [m.headers["authorization"] for m in job.sent] == [f"Bearer {KEY}", f"Bearer {TOKEN}x"]
    for url in ("https://two.test", "https://none.test"):
        assert refusal(job, url, bearer).reason == "token_as_key"


def test_no_request_uses_a_value_once_it_was_replaced_or_removed(harness, ctx, operator):
    harness.set("KEY", KEY, hosts=["api.example.test"])
    job = harness.job("KEY")
    headers = {"X-Key": job.env["KEY"]}
    job.server = lambda request: reply(f"{KEY} ghp_newer-value".encode())
    job(API, headers)
    opened = time.monotonic()
    assert harness.wait(job.credentials.still_valid(["KEY"], opened))

    harness.set("KEY", "ghp_newer-value")
    assert job(API, headers).body.decode().split() == [job.env["KEY"]] * 2
    assert job.sent[-1].headers["x-key"] == "ghp_newer-value"
    assert not harness.wait(job.credentials.still_valid(["KEY"], opened))
    assert harness.wait(job.credentials.still_valid(["KEY"], time.monotonic()))
    assert refusal(job, API, headers, revoked={"KEY"}).reason == "secret_revoked"

    secret_store.remove(ctx, operator, "acme", "KEY")
    assert refusal(job, API, headers).reason == "secret_revoked"
    assert not harness.wait(job.credentials.still_valid(["KEY"], time.monotonic()))
    assert len(job.sent) == 2


def test_a_webhooks_path_and_query_stay_outside(harness):
    harness.set("SLACK_WEBHOOK", "https://hooks.slack.test/services/T01/B02/Xy7secretpath")
    harness.set("TEAMS", "https://teams.test/invoke?v=1&sig=s1gnature", kind="url")
    job = harness.job("SLACK_WEBHOOK", "TEAMS")
    job.server = lambda request: reply({"no such page": request.first}, 404)
    slack, teams = job.env["SLACK_WEBHOOK"], job.env["TEAMS"]
    assert slack.startswith("https://hooks.slack.test/services/midwatch")

    replies = [job(slack), job(f"{slack}/fail?wait=1"), job(teams)]

    assert [request.first for request in job.sent] == [
        "/services/T01/B02/Xy7secretpath",
        "/services/T01/B02/Xy7secretpath/fail?wait=1",
        "/invoke?v=1&sig=s1gnature",
    ]
    seen = json.dumps([job.env, [answer.json for answer in replies]])
    assert not any(part in seen for part in ("T01", "Xy7secretpath", "s1gnature"))


def test_a_nested_prompt_never_gets_the_value(harness):
    harness.set("KEY", KEY, hosts=["api.example.test"], places=EVERYWHERE)
    job = harness.job("KEY")
    say = f"say {job.env['KEY']}"
    for body in [
        json.dumps({"inputs": say}),
        json.dumps([{"prompt": say}]),
        f'{{"\\u0070rompt": "{say}"}}',
        f'{{"a": {{"prompt": "{say}"}}, "a": 1}}',
        json.dumps({"prompt": say, "padding": [0] * 600_000}),
    ]:
        job(API, body=body)
        assert job.sent[-1].body == body.encode()

    job(API, body={"auth": {"key": job.env["KEY"]}, "instances": [{"prompt": say}]})
    assert job.sent[-1].json == {"auth": {"key": KEY}, "instances": [{"prompt": say}]}


@pytest.mark.parametrize("path", ["/bot123456:{}/send?chat_id=42", "/api/webhooks/1234/{}/slack"])
def test_a_webhooks_token_is_scrubbed_wherever_it_appears(harness, path):
    token = "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"
    harness.set("HOOK", API + path.format(token), kind="url")
    job = harness.job("HOOK")
    job.server = lambda request: reply({"path": request.first, "token": token})
    fake = job.env["HOOK"].removeprefix(API)

    seen = job(job.env["HOOK"]).json

    assert (seen["path"].partition("?")[0], seen["token"]) == (fake, fake.rpartition("/")[2])


def test_the_token_is_found_among_look_alikes_and_odd_bytes(harness):
    harness.set("KEY", KEY, hosts=["api.example.test"])
    job = harness.job("KEY")
    job(API, {"X-Noise": "é" + "eyJ" * 20_000, "X-Key": TOKEN})
    assert job.sent[0].headers["x-key"] == KEY


def test_a_gate_shows_a_query_without_its_credentials():
    query = f"id=7&Api_Key=a&next=/b?token=c&blob={'x' * 40}&{'key' * 20_000}"
    assert shown_query(query) == f"id=7&Api_Key=...&next=...&blob=...&{'key' * 20_000}"
