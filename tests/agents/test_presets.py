"""What `agent` expands to, and how the runner reads a program. No real program runs here."""

import json
import subprocess
import sys
from dataclasses import replace

import jsonschema
import pytest

from midwatch.client.taskfile import digest_in, read_task_file
from midwatch.model.agent_presets import PRESETS
from midwatch.model.errors import Invalid
from midwatch.model.llm.unmetered import opens_unmetered
from midwatch.model.network.rules import parse_rule
from midwatch.model.review import comparison
from midwatch.model.runs import agent_job
from midwatch.model.runs.environment import job_environment
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.parse import parse_task_file
from midwatch.model.taskfile.schema import task_file_schema
from midwatch.model.units import GiB, MiB
from midwatch.records import tasks
from midwatch.sandbox_image import agent_runner
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts
from midwatch.stack import samples


def parsed(*lines):
    text = "".join(f"    {line}\n" for line in lines)
    return parse_task_file(f"tasks:\n  triage:\n{text}", "midwatch.yaml")["triage"].spec


@pytest.mark.parametrize("name", PRESETS)
def test_a_name_and_a_prompt_are_a_whole_task(name):
    spec, preset = parsed(f"agent: {name}", "prompt: Fix it."), PRESETS[name]
    assert spec.dependencies.programs == (f"{preset.package}@{preset.version}",)
    assert (spec.secrets, spec.allow, spec.memory) == ((preset.secret,), preset.allow, 1 * GiB)
    assert (spec.transcript, spec.unmetered, spec.guardrails.read_first) == (True, "refuse", "warn")
    assert comparison.red_flags(comparison.Contents(spec)) == []
    assert [
        rule for rule in spec.allow if "POST" in rule and opens_unmetered(parse_rule(rule))
    ] == []
    assert [file.path for file in comparison.Contents(spec).files][:2] == ["prompt", "command"]


def test_the_tasks_own_keys_add_to_the_preset_or_win():
    spec = parsed(
        "agent: {name: codex, version: 0.200.0, model: gpt-5}",
        "prompt: Fix it.",
        "allow: example.com",
        "secrets: [OPENAI_API_KEY, OTHER]",
        "dependencies: {python: [rich]}",
        "memory: 512MiB",
        "transcript: false",
        "unmetered: warn",
        "guardrails: {read_first: off}",
    )
    assert (spec.allow[-1], spec.secrets) == ("example.com", ("OPENAI_API_KEY", "OTHER"))
    assert (spec.dependencies.python, *spec.dependencies.programs) == (
        ("rich",),
        "@openai/codex@0.200.0",
    )
    assert (spec.memory, spec.transcript, spec.unmetered) == (512 * MiB, False, "warn")
    assert (spec.guardrails.read_first, "--model=gpt-5" in spec.command) == ("off", True)


def test_a_later_preset_does_not_change_a_stored_revision(monkeypatch):
    spec = TaskSpec(agent="codex", prompt="Fix it.")
    monkeypatch.setitem(PRESETS, "codex", replace(PRESETS["codex"], version="9", allow=("*",)))
    stored = TaskSpec.model_validate(spec.model_dump(mode="json"))
    agent_job.check_task(stored)
    assert stored == spec != TaskSpec(agent="codex", prompt="Fix it.")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["agent: claude", "prompt: Go."], "line 3: .*choose claude-code or codex"),
        (["agent: {model: gpt-5}", "prompt: Go."], "line 3: .*`name` is missing"),
        (["agent: {name: codex, turns: 3}", "prompt: Go."], "line 3: .*key is `max_turns`"),
        (["agent: {name: codex, version: 'a b'}", "prompt: Go."], "line 3: .*not a version"),
        (["agent: codex"], "needs a `prompt`"),
        (["prompt: Go."], "line 3: .*is for an `agent`"),
        (["agent: codex", "prompt: Go.", "command: ls"], "keep one of them"),
        (["agent: codex", "prompt: " + "x" * 70_000], "`prompt` must be text of at most"),
    ],
)
def test_a_mistake_gives_one_error_that_names_it(lines, message):
    with pytest.raises(Invalid, match=message) as raised:
        parsed(*lines)
    assert "\n" not in str(raised.value)


def test_the_schema_asks_for_a_command_or_an_agent_with_a_prompt():
    def valid(**keys):
        validator = jsonschema.Draft202012Validator(task_file_schema())
        return validator.is_valid({"tasks": {"triage": keys}})

    assert all(valid(agent=agent, prompt="Go.") for agent in ("codex", {"name": "codex"}))
    assert not any([valid(agent="codex"), valid(agent="other", prompt="Go."), valid(retries=1)])


@pytest.mark.parametrize(("tier", "memory"), [("free", 512 * MiB), ("pro", 1 * GiB)])
def test_the_starter_fits_every_tier(ctx, operator, tmp_path, tier, memory):
    tenant, file = accounts.create(ctx, operator, "acme", tier), tmp_path / "midwatch.yaml"
    samples.write_starter(tmp_path, "claude-code")
    drafts = {
        n: revisions.TaskDraft(TaskSpec(**t["spec"])) for n, t in read_task_file(file).items()
    }
    [task] = revisions.apply(ctx, operator, "acme", drafts)
    with ctx.db.read() as tx:
        assert tasks.revision(tx, tenant.id, task["digest"]).spec.memory == memory
    assert "midwatch secret set ANTHROPIC_API_KEY" in task["warnings"][0]
    assert digest_in(file, "report", [task["digest"]]) == task["digest"]


def answer(text):
    return {"type": "result", "subtype": "success", "is_error": False, "result": text}


@pytest.mark.parametrize(
    ("name", "events", "reason", "words"),
    [
        ("claude-code", [answer("I never gave up. Not GAVE UP: this.")], None, ""),
        ("claude-code", [answer("I tried.\n\n## GAVE UP\nNo key.")], "gave_up", "gave up: No key."),
        ("claude-code", [answer("Invalid key") | {"is_error": True}], "exit_code", "Invalid key."),
        ("claude-code", ["not an event", [1]], "exit_code", "exited with 0 before it had finished"),
        ("codex", [{"type": "turn.failed", "error": {"message": "401"}}], "exit_code", ": 401."),
        ("codex", [{"type": "error", "message": "Retrying"}, {"type": "turn.completed"}], None, ""),
    ],
)
def test_the_runner_goes_by_the_events_and_not_by_the_exit_code(
    name, events, reason, words, tmp_path
):
    spec = TaskSpec(agent=name, prompt="Go.")
    env = job_environment(spec, "run", 1, {}, None, "2027-01-04")
    env |= agent_job.runner_variables(spec, env) | {"HOME": str(tmp_path)}
    program = [sys.executable, "-c", "import sys; print(*sys.argv[1:], sep='\\n')"]
    argv = [sys.executable, "-I", agent_runner.__file__, *program, *map(json.dumps, events)]
    done = subprocess.run(argv, env=env, capture_output=True, check=False)

    outcome = agent_job.failure(done.returncode, done.stdout + done.stderr)
    assert (outcome and outcome.reason, done.returncode == 0) == (reason, reason is None)
    assert not outcome or words in outcome.message
