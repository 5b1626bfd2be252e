"""A task's definition: its code, its permissions and when it runs."""

from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    field_validator,
    model_validator,
)

from midwatch.model import agent_presets
from midwatch.model.fields import Duration, IndexUrl, Size, Text, Variable, rule
from midwatch.model.names import check_name
from midwatch.model.units import MiB

Policy = Literal["allow", "ask", "deny"]
TaskName = Annotated[str, AfterValidator(rule(partial(check_name, "task")))]
WorkspaceName = Annotated[str, AfterValidator(rule(partial(check_name, "workspace")))]
ImageName = Annotated[str, AfterValidator(rule(partial(check_name, "image")))]
ChannelName = Annotated[str, AfterValidator(rule(partial(check_name, "channel")))]
McpServerName = Annotated[str, AfterValidator(rule(partial(check_name, "MCP server")))]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class BodyRule(_Section):
    request: Text
    body: Text


class LeakCheck(_Section):
    skip: tuple[Text, ...] = ()


class Gates(_Section):
    install: Policy = "allow"
    pipe_to_shell: Policy = "deny"
    bulk_delete: Policy = "ask"
    commit: Literal["allow", "ask"] = "allow"
    commands: dict[Text, Policy] = {}


class Guardrails(_Section):
    files: Literal["off", "warn", "enforce"] = "warn"
    prompt: bool = False
    read_first: Literal["off", "warn", "enforce"] = "off"


class McpServer(_Section):
    """A remote server, with `url`, or one that runs in the sandbox, with `command`."""

    url: Text | None = None
    secret: Variable | None = None
    tools: tuple[Text, ...] | None = None  # None means all.
    ask: tuple[Text, ...] = ()
    command: tuple[Text, ...] = ()


class Narrowing(_Section):
    """Once the run has used this secret or host, only what `allow` lists stays allowed."""

    secret: Variable | None = None
    host: Text | None = None
    allow: tuple[Text, ...] = ()


class Alarms(_Section):
    """What happens to a run that leaks a secret, or has `denials` requests denied in a minute."""

    on_leak: Literal["nothing", "revoke", "pause"] = "nothing"
    on_denials: Literal["nothing", "revoke", "pause"] = "nothing"
    denials: int = Field(20, ge=1, le=10_000)


class Expect(_Section):
    """What a run must have done to count as a success."""

    changed: tuple[Text, ...] = ()
    requests: tuple[Text, ...] = ()
    output: Text | None = None


class Deliver(_Section):
    """What is sent to the task's channels after a success."""

    files: tuple[Text, ...] = ()
    output: bool = False
    to: tuple[ChannelName, ...] | None = None
    when: Literal["changed", "always"] = "changed"


class Triggers(_Section):
    """Events that start a run."""

    webhook: bool = False
    files: tuple[Text, ...] = ()


class Dependencies(_Section):
    """Packages that are installed once, at approval: a list of them, or a file of the skill."""

    python: Text | tuple[Text, ...] = ()
    node: Text | tuple[Text, ...] = ()
    programs: tuple[Text, ...] = ()
    index: IndexUrl | None = None
    registry: IndexUrl | None = None
    secret: Variable | None = None


AgentName = Annotated[
    str,
    AfterValidator(rule(agent_presets.check_name)),
    Field(json_schema_extra={"enum": [*agent_presets.PRESETS]}),
]


class Agent(_Section):
    """A program that works from `prompt`."""

    name: AgentName
    version: Annotated[str, AfterValidator(rule(agent_presets.check_version))] | None = None
    model: Text | None = None
    max_turns: int | None = Field(None, ge=1, le=100_000)


_AgentOrName = Annotated[
    Agent,
    BeforeValidator(
        lambda value: {"name": value} if isinstance(value, str) else value,
        json_schema_input_type=AgentName | Agent,
    ),
]


def _command_or_agent(schema: dict[str, Any]) -> None:
    del schema["required"]
    schema["if"] = {"required": ["agent"]}
    schema |= {"then": {"required": ["prompt"]}, "else": {"required": ["command"]}}


class TaskSpec(_Section):
    model_config = ConfigDict(json_schema_extra=_command_or_agent)

    command: Text | tuple[Text, ...]
    agent: _AgentOrName | None = None
    prompt: Text | None = None
    image: ImageName = "default"
    dependencies: Dependencies = Dependencies()
    workspace: WorkspaceName = "default"
    read: tuple[Text, ...] | None = None
    write: tuple[Text, ...] | None = None
    sync: Literal["end", "live"] = "end"
    allow: tuple[Text, ...] = ()
    deny: tuple[Text | BodyRule, ...] = ()
    ask: tuple[Text | BodyRule, ...] = ()
    narrow: tuple[Narrowing, ...] = ()
    alarms: Alarms = Alarms()
    mcp: dict[McpServerName, McpServer] = {}
    secrets: tuple[Variable, ...] = Field((), validate_default=True)
    leak_check: LeakCheck = LeakCheck()
    env: dict[Variable, Text] = {}
    params: dict[Variable, Text] = {}
    gates: Gates = Gates()
    guardrails: Guardrails = Guardrails()
    budget: Decimal | None = Field(None, ge=0, le=1_000_000)
    monthly_budget: Decimal | None = Field(None, ge=0, le=1_000_000)
    unmetered: Literal["warn", "refuse"] | None = None
    transcript: bool = False
    schedule: Text | None = None
    timezone: Text | None = None
    after: TaskName | tuple[TaskName, ...] | None = None
    triggers: Triggers = Triggers()
    timeout: Duration = timedelta(minutes=10)
    memory: Size = 512 * MiB
    retries: int = Field(0, ge=0, le=20)
    at_most_once: bool = False
    overlap: Literal["skip", "queue", "replace"] = "skip"
    catch_up: Duration = timedelta(hours=12)
    gate_timeout: Duration = timedelta(hours=12)
    notify: tuple[ChannelName, ...] | None = None
    expect: Expect = Expect()
    skip_on_exit: int | None = Field(None, ge=1, le=255)
    deliver: Deliver | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _with_preset(cls, keys: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A stored revision has its command, so a preset is applied only once."""
        if isinstance(keys, dict) and "command" not in keys:
            if keys.get("agent") is not None:
                keys = agent_presets.expand(validate(keys | {"command": ()}))
            elif "prompt" in keys:  # A later check says that `agent` is what is missing.
                keys = keys | {"command": "true"}
        return validate(keys)

    @field_validator("secrets")
    @classmethod
    def _with_mcp_secrets(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        more = dict.fromkeys(server.secret for server in info.data.get("mcp", {}).values())
        return (*names, *(name for name in more if name and name not in names))

    @field_validator("after")
    @classmethod
    def _one_parent_as_a_name(cls, after: str | tuple[str, ...] | None) -> object:
        """`[fetch]` and `fetch` are the same revision."""
        names = tuple(dict.fromkeys(after)) if isinstance(after, tuple) else (after,)
        return names if len(names) > 1 else next(iter(names), None)

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.after,) if isinstance(self.after, str) else self.after or ()

    @property
    def has_budget(self) -> bool:
        return self.budget is not None or self.monthly_budget is not None

    @property
    def refuses_unmetered(self) -> bool:
        if self.unmetered is None:
            return self.monthly_budget is not None
        return self.unmetered == "refuse"

    @property
    def argv(self) -> list[str]:
        if isinstance(self.command, str):
            return ["bash", "-eo", "pipefail", "-c", self.command]
        return list(self.command)
