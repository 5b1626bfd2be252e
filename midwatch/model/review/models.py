"""What a task may spend on models, and which MCP tools it may call, in plain words."""

import shlex
from collections.abc import Iterator

from midwatch.model.llm.unmetered import unmetered_rules
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_money


def spending(spec: TaskSpec) -> Iterator[str]:
    if spec.budget is not None:
        yield f"May spend ${format_money(spec.budget)} a run on models."
    if spec.monthly_budget is not None:
        yield f"May spend ${format_money(spec.monthly_budget)} a month on models, over all runs."
    if spec.secrets and not spec.has_budget:
        yield "Has no budget for model calls."
    if spec.refuses_unmetered:
        yield "May not use a provider's routes that are not metered."
    elif (spec.secrets or spec.has_budget) and unmetered_rules(spec):
        yield (
            "May use a provider's routes that are not metered, and that no budget stops; "
            "`unmetered: refuse` would rule them out."
        )
    if spec.transcript:
        yield "Its conversations with models are recorded."


def mcp_servers(spec: TaskSpec) -> Iterator[str]:
    for name, server in spec.mcp.items():
        if server.command:
            yield (
                f"May run the MCP server {name} in its sandbox, with "
                f"`{shlex.join(server.command)}`. Only the sandbox's own limits hold for it."
            )
            continue
        tools = "any tool" if server.tools is None else ", ".join(server.tools) or "no tool"
        key = f", with {server.secret}" if server.secret else ""
        yield f"May call {tools} of the MCP server {name} at {server.url}{key}."
        if server.ask:
            yield f"Must ask to call {', '.join(server.ask)} of the MCP server {name}."
