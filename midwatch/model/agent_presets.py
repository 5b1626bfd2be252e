"""The programs that `agent` can name. Adding one is one entry in `PRESETS`.

A preset becomes ordinary keys when a task is read, and the revision stores those. So the review
shows them, and a later preset changes no approved task.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from midwatch.model.errors import Invalid
from midwatch.model.units import GiB, format_size

if TYPE_CHECKING:
    from midwatch.model.task import TaskSpec

INSTRUCTIONS = "{instructions}"  # In a command, this is replaced as the job starts.

_MEMORY = 1 * GiB
_MAX_TOOL_TIME = timedelta(days=24)  # A longer one overflows JavaScript's timers.
# Codex gives a stdio server only the variables that it is told to.
_SANDBOX_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("NPM_CONFIG_PREFIX", "NPM_CONFIG_UPDATE_NOTIFIER", "MIDWATCH_RUN_ID", "MIDWATCH_DATE"),
)


class Event(NamedTuple):
    """What a JSON line of the program's output means. Keys are paths, like `item.type`."""

    means: Literal["answer", "done", "error", "note", "turn", "max_turns"]
    when: Mapping[str, str]  # Each value must match its regular expression.
    text: str | None = None


@dataclass(frozen=True)
class Preset:
    title: str
    package: str  # On npm.
    version: str
    secret: str
    allow: tuple[str, ...]
    command: Callable[["TaskSpec"], Iterator[str]]  # It reads the prompt from standard input.
    skills: str  # The folder in which it looks for skills.
    events: tuple[Event, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    secret_variable: str | None = None  # Where it looks for the key, if not under `secret`.


def _claude_code(spec: "TaskSpec") -> Iterator[str]:
    assert spec.agent
    yield from ("claude", "--print", "--output-format=stream-json", "--verbose")
    yield from ("--dangerously-skip-permissions", "--no-session-persistence")
    yield f"--append-system-prompt={INSTRUCTIONS}"
    if spec.agent.model:
        yield f"--model={spec.agent.model}"
    if spec.agent.max_turns:
        yield f"--max-turns={spec.agent.max_turns}"
    servers: dict[str, dict[str, Any]] = {}
    for name, server in spec.mcp.items():
        if server.command:
            servers[name] = {"command": server.command[0], "args": server.command[1:]}
            continue
        servers[name] = {"type": "http", "url": server.url, "timeout": 1000 * _tool_seconds(spec)}
        if server.secret:
            servers[name]["headers"] = {"Authorization": f"Bearer ${{{server.secret}}}"}
    yield "--strict-mcp-config"
    if servers:
        yield f"--mcp-config={json.dumps({'mcpServers': servers})}"


def _codex(spec: "TaskSpec") -> Iterator[str]:
    assert spec.agent
    # Its own sandbox does not work inside gVisor.
    yield from ("codex", "exec", "--json", "--dangerously-bypass-approvals-and-sandbox")
    yield from ("--skip-git-repo-check", "--ephemeral")
    if spec.agent.model:
        yield f"--model={spec.agent.model}"
    settings: dict[str, object] = {
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
        "features.api_key_model_discovery": False,
        "features.apps": False,
        "features.plugins": False,
        "features.omit_skill_descriptions": False,
        "skills.bundled.enabled": False,
        # The provider's own search would get round the task's network rules.
        "web_search": "disabled",
        # Otherwise it hides variables with names like TOKEN, which hold only placeholders here.
        "shell_environment_policy.ignore_default_excludes": True,
    }
    for name, server in spec.mcp.items():
        own: dict[str, object] = {"url": server.url, "bearer_token_env_var": server.secret}
        if server.command:
            variables = [*spec.secrets, *spec.env, *spec.params, *_SANDBOX_VARIABLES]
            own = {"command": server.command[0], "args": server.command[1:], "env_vars": variables}
        own |= {
            "required": True,
            "startup_timeout_sec": 120,
            "tool_timeout_sec": _tool_seconds(spec),
        }
        settings |= {f"mcp_servers.{name}.{key}": value for key, value in own.items() if value}
    for key, value in settings.items():
        yield f"--config={key}={json.dumps(value, ensure_ascii=False)}"
    yield from (f"--config=developer_instructions={INSTRUCTIONS}", "-")


def _tool_seconds(spec: "TaskSpec") -> int:
    """A call of an MCP tool may have to wait at a gate."""
    return int(min(spec.timeout + spec.gate_timeout, _MAX_TOOL_TIME).total_seconds())


PRESETS = {
    "claude-code": Preset(
        title="Claude Code",
        package="@anthropic-ai/claude-code",
        version="2.1.358",
        secret="ANTHROPIC_API_KEY",
        allow=(
            "POST api.anthropic.com/v1/messages",
            "POST api.anthropic.com/v1/messages/count_tokens",
            "GET api.anthropic.com/api/claude_code/**",
        ),
        command=_claude_code,
        env={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
        skills="~/.claude/skills",
        events=(
            Event("max_turns", {"type": "result", "subtype": "error_max_turns"}),
            Event("error", {"type": "result", "subtype": "error.*"}, "errors"),
            Event("error", {"type": "result", "is_error": "true"}, "result"),
            Event("done", {"type": "result"}, "result"),
            Event(
                "note", {"subtype": "init", "mcp_servers": ".*(failed|needs-auth).*"}, "mcp_servers"
            ),
        ),
    ),
    "codex": Preset(
        title="Codex",
        package="@openai/codex",
        version="0.177.3",
        secret="OPENAI_API_KEY",
        secret_variable="CODEX_API_KEY",
        allow=(
            "GET,POST api.openai.com/v1/responses",
            "POST api.openai.com/v1/responses/compact",
            "GET api.openai.com/v1/models",
        ),
        command=_codex,
        skills="~/.agents/skills",
        events=(
            Event("answer", {"type": "item.completed", "item.type": "agent_message"}, "item.text"),
            Event("note", {"item.type": "error"}, "item.message"),
            Event(
                "turn",
                {"type": "item.started", "item.type": "command_execution|file_change|.*tool_call"},
            ),
            Event("error", {"type": "turn.failed"}, "error.message"),
            Event("note", {"type": "error"}, "message"),
            Event("done", {"type": "turn.completed"}),
        ),
    ),
}


def check_name(name: str) -> str:
    if name not in PRESETS:
        raise Invalid(f"there is no preset {name[:80]!r}; choose {' or '.join(PRESETS)}.")
    return name


def check_version(version: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,63}", version, re.ASCII):
        raise Invalid("it is not a version; write it like 2.1.0.")
    return version


def with_default_memory(spec: "TaskSpec") -> "TaskSpec":
    """Replace the preset's memory with the usual default, for a tier that allows less."""
    if spec.agent is None or spec.memory != _MEMORY:
        return spec
    return spec.model_copy(update={"memory": type(spec).model_fields["memory"].default})


def program_of(spec: "TaskSpec") -> str:
    assert spec.agent
    preset = PRESETS[spec.agent.name]
    return f"{preset.package}@{spec.agent.version or preset.version}"


def expand(spec: "TaskSpec") -> dict[str, Any]:
    """The keys of a task that has `agent` and no command. Its own add to the preset's, or win."""
    assert spec.agent
    preset, own = PRESETS[spec.agent.name], spec.model_dump(mode="json", exclude_unset=True)
    programs = [program_of(spec), *spec.dependencies.programs]
    env = {name: value for name, value in preset.env.items() if name not in spec.params}
    return {
        "memory": format_size(_MEMORY),
        "transcript": True,
        **own,
        "agent": own["agent"] | {"version": spec.agent.version or preset.version},
        "command": [*preset.command(spec)],
        "dependencies": own.get("dependencies", {}) | {"programs": programs},
        "allow": [*dict.fromkeys([*preset.allow, *spec.allow])],
        "secrets": [*dict.fromkeys([preset.secret, *spec.secrets])],
        "env": env | spec.env,
        "unmetered": spec.unmetered or "refuse",
        "guardrails": {"read_first": "warn"} | own.get("guardrails", {}),
    }
