"""The real Claude Code and Codex, from npm, in the real sandbox, against scripted providers."""

import json
import subprocess
from base64 import b64encode
from contextlib import closing
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from midwatch.model.agent_presets import PRESETS
from tests.gateway.servers import git_server
from tests.support import agent_programs
from tests.support.mcp_server import notes_server
from tests.support.providers import Provider, Say, Use
from tests.support.registries import NpmRegistry
from tests.support.serving import serving
from tests.support.stack import Stack
from tests.support.upstreams import Host

pytestmark = pytest.mark.timeout(900)  # The first test of each program installs it.

KEY, GIT_TOKEN, NOTES_TOKEN = "made-up-key-7c1e55", "made-up-git-91b2d4", "made-up-notes-40aa17"
SKILL = "---\nname: house-style\ndescription: How we word commit messages.\n---\nBe brief.\n"
PUSH = 'git commit -qam "Add, do not subtract" && git push -q https://x:$GIT_TOKEN@{}/app.git main'
LOCAL_SERVER = """
import json, os, sys
results = {
    "initialize": {"capabilities": {"tools": {}}, "serverInfo": {"name": "local", "version": "1"}},
    "tools/list": {"tools": [{"name": "colour", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "It is " + os.environ["COLOUR"]}]},
}
for asked in map(json.loads, sys.stdin):
    version = {"protocolVersion": "2025-06-18"} if asked["method"] == "initialize" else {}
    reply = {"error": {"code": -32601, "message": "No such method."}}
    if asked["method"] in results:
        reply = {"result": results[asked["method"]] | version}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}), flush=True)
"""


class Program(NamedTuple):
    name: str
    host: str
    model: str

    @property
    def agent(self):
        return {"name": self.name, "model": self.model}

    def shell(self, command):
        if self.name == "codex":
            return Use("exec_command", {"cmd": command, "yield_time_ms": 30_000})
        return Use("Bash", {"command": command})

    def mcp(self, server, tool, **arguments):
        if self.name == "codex":
            return Use(tool, arguments, namespace=f"mcp__{server}")
        return Use(f"mcp__{server}__{tool}", arguments)


PROGRAMS = [
    Program("claude-code", "api.anthropic.com", "claude-sonnet-4-5"),
    Program("codex", "api.openai.com", "gpt-5"),
]


class Model:
    """A provider whose script a test can replace."""

    def __init__(self):
        self.follow(Say("Hello"))

    def follow(self, *script):
        self.provider = Provider(list(script))
        return self.provider

    async def __call__(self, scope, receive, send):
        await self.provider.app(scope, receive, send)


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, dockerd, upstreams, model):
    """An installation on which the providers' real names lead to `model`."""
    registry = NpmRegistry(upstreams.host(), agent_programs.packages())
    hosts = [Host(program.host, upstreams.authority, [443]) for program in PROGRAMS]
    mapped = {
        f"{host.name}:443": "{}:{}".format(*host.sockets[443].getsockname()) for host in hosts
    }
    settings = upstreams.settings | {"npm_registry": registry.url, "pool_size": 0}
    settings["egress_hosts"] = settings["egress_hosts"] | mapped
    borrowed = {"docker_host": dockerd.docker_host, "base_image": dockerd.base_image}
    with (
        serving(model, websockets=True) as url,
        Stack(tmp_path_factory.mktemp("stack"), **settings, **borrowed) as stack,
    ):
        for host in hosts:
            host.forward(urlsplit(url).port)
        yield stack
    for host in hosts:
        host.close()


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda program: program.name)
def program(request):
    return request.param


@pytest.fixture(scope="module")
def midwatch(stack, program, tmp_path_factory):
    """One tenant for each program, which is therefore installed once, on the smallest tier."""
    with closing(stack.new_tenant(tmp_path_factory.mktemp("tenant"), tier="free")) as cli:
        stack.operator("secret", "set", PRESETS[program.name].secret, "--shared", input=KEY)
        yield cli


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


def run(midwatch, task):
    runs = midwatch.client.runs
    record = runs.wait(runs.start(task)["id"])
    return record, (record["message"], runs.logs(record["id"]).decode()[-3000:])


@pytest.mark.timeout(900)  # It installs the program, which takes minutes on a busy machine.
def test_the_starter_runs_on_a_shared_key_with_no_denial(midwatch, program, model):
    provider = model.follow(program.shell("echo Quiet. > out/report.md"), Say("All is quiet."))
    midwatch("init", "--agent", program.name)
    [task] = midwatch("apply", json=True)
    midwatch("approve", task["name"], "--digest", task["digest"])
    done = midwatch("run", task["name"], timeout=900)

    [record] = midwatch("runs", json=True)
    assert (done.stdout, task["warnings"]) == ("All is quiet.\n", [])
    assert (midwatch.client.egress.denials(record["id"]), record["files"]["added"]) == ([], 1)
    assert record["usage"]["input_tokens"] == provider.input_tokens > 0
    preset = PRESETS[program.name]
    package = {"ecosystem": "node", "name": preset.package, "version": preset.version}
    assert package in midwatch("deps", task["name"], json=True)


def test_it_fixes_a_repository_pushes_and_calls_mcp_tools(
    midwatch, program, model, upstreams, tmp_path
):
    remote, notes_host, app = upstreams.host(), upstreams.host(), tmp_path / "files" / "app"
    git(tmp_path, "init", "-q", "--bare", "app.git")
    remote.serve(git_server(tmp_path, "Basic " + b64encode(f"x:{GIT_TOKEN}".encode()).decode()))
    git(tmp_path, "init", "-qb", "main", app)
    (app / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    git(app, "add", ".")
    git(app, "commit", "-qm", "Add sums")
    midwatch("files", "push", "-w", "code", app.parent)
    (skill := tmp_path / "skill").mkdir()
    # As Notepad saves it.
    (skill / "SKILL.md").write_bytes(SKILL.replace("\n", "\r\n").encode("utf-8-sig"))
    (skill / "server.py").write_text(LOCAL_SERVER)
    secrets = midwatch.client.secrets
    secrets.set(PRESETS[program.name].secret, f"own-{KEY}")
    secrets.set("GIT_TOKEN", GIT_TOKEN, hosts=[remote.name])
    secrets.set("NOTES_TOKEN", NOTES_TOKEN, hosts=[notes_host.name])
    script = [
        program.mcp("notes", "get_note", name="todo"),
        program.mcp("local", "colour"),
        program.shell("cat app/sums.py"),
        program.shell("sed -i 's/a - b/a + b/' app/sums.py"),
        program.shell(f"cd app && {PUSH.format(remote.name)} && echo Pushed."),
        Say("`add` subtracted.\nIt is fixed."),
    ]
    provider = model.follow(*script)
    with notes_server(notes_host, NOTES_TOKEN) as notes:
        task = midwatch.task(
            agent=program.agent,
            prompt="Fix the failing test, and say what was wrong.",
            skill=str(skill),
            workspace="code",
            write=["app/"],
            allow=[remote.name],
            secrets=["GIT_TOKEN"],
            env={"COLOUR": "teal"},
            budget=1,
            mcp={
                "notes": {"url": notes.url, "secret": "NOTES_TOKEN", "tools": ["get_note"]},
                "local": {"command": ["python3", "/skill/server.py"]},
            },
        )
        done = midwatch("run", task, "--for", "2026-03-02", timeout=900)
    [record] = midwatch("runs", "--task", task, json=True)

    assert (done.stdout, notes.calls) == ("`add` subtracted.\nIt is fixed.\n", ["get_note"])
    assert "a + b" in git(tmp_path / "app.git", "show", "main:sums.py")
    assert "a + b" in midwatch("files", "cat", "-w", "code", "app/sums.py").stdout
    assert (midwatch.client.egress.denials(record["id"]), record["warnings"]) == ([], [])

    usage, calls = record["usage"], midwatch("calls", record["id"], json=True)
    counted = (provider.input_tokens, provider.output_tokens)
    assert (usage["input_tokens"], usage["output_tokens"]) == counted == (6000, 1200)
    rates = {"claude-sonnet-4-5": ("3", "15"), "gpt-5": ("1.25", "10")}[program.model]
    cost = sum(Decimal(rate) * tokens for rate, tokens in zip(rates, counted, strict=True)) / 10**6
    assert Decimal(usage["model_cost_usd"]) == sum(Decimal(c["cost_usd"]) for c in calls) == cost
    assert all(f"own-{KEY}" in str(asked.headers) for asked in provider.requests)

    transcript = midwatch("transcript", record["id"], json=True)
    said = [e["input"] if e["tool"] else e["text"] for e in transcript if e["role"] == "assistant"]
    assert said == [step.input for step in script[:-1]] + [script[-1].text]
    results = [entry["text"] for entry in transcript if entry["role"] == "tool"]
    for text, part in zip(results, ["Fix the test.", "teal", "a - b", "", "Pushed."], strict=True):
        assert part in text
    told = "\n".join(entry["text"] for entry in transcript if entry["role"] in ("system", "user"))
    for part in (
        "Monday, 2026-03-02",
        "The file index is:\napp/sums.py",
        "update that instead of making a copy",
        "only these paths there: app/.",
        f"hosts and routes: {remote.name}.",
        "How we word commit messages.",  # The program itself has read the skill.
        "Fix the failing test, and say what was wrong.",
    ):
        assert part in told
    sent = json.dumps([transcript, [asked.body for asked in provider.requests]])
    assert [word for word in (KEY, GIT_TOKEN, NOTES_TOKEN, "erase_all") if word in sent] == []


@pytest.mark.parametrize("reason", ["gave_up", "budget", "max_turns"])
def test_a_run_that_did_not_finish_fails_with_the_true_reason(midwatch, program, model, reason):
    work = program.shell("echo half >> done.txt")
    script, keys, words = {
        "gave_up": ([work, Say("**GAVE UP:** The tests need a database.")], {}, "need a database"),
        "budget": ([work], {"budget": "0.005"}, "its budget is $0.005"),
        "max_turns": ([work], {"agent": program.agent | {"max_turns": 2}}, "`max_turns`"),
    }[reason]
    provider = model.follow(*script)
    record, log = run(midwatch, midwatch.task(**{"agent": program.agent, "prompt": "Go."} | keys))

    assert (record["status"], record["reason"], record["version"]) == ("failed", reason, None), log
    assert words in record["message"]
    assert provider.input_tokens <= 4000
