"""What a task's `gates` say about one step of its job."""

from collections.abc import Sequence

from midwatch.model.task import Gates, Policy

_STRICTEST_FIRST: tuple[Policy, ...] = ("deny", "ask", "allow")


def policy_for(gates: Gates, kind: str, patterns: Sequence[str] = ()) -> Policy:
    """`patterns` are the keys of `gates.commands` that the guest says a command matched."""
    if kind == "command":
        matched = [gates.commands[pattern] for pattern in patterns if pattern in gates.commands]
        return min(matched, key=_STRICTEST_FIRST.index, default="deny")
    policies: dict[str, Policy] = {
        "install": gates.install,
        "pipe_to_shell": gates.pipe_to_shell,
        "bulk_delete": gates.bulk_delete,
        "commit": gates.commit,
        "request": "ask",
        "unlisted": "ask",
        "mcp": "ask",
    }
    return policies[kind]
