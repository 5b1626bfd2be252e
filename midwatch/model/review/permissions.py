"""What a task may do, in plain words."""

from collections.abc import Iterable, Iterator

from midwatch.model.agent_presets import PRESETS
from midwatch.model.network.rules import parse_rule
from midwatch.model.review.models import mcp_servers, spending
from midwatch.model.schedules.cron import Schedule
from midwatch.model.task import BodyRule, Policy, TaskSpec, Triggers
from midwatch.model.units import format_duration, format_size, pluralize

_GATED: dict[Policy, str] = {"allow": "May {}.", "ask": "Must ask to {}.", "deny": "May not {}."}
_RESPONSES = {"revoke": "loses its secrets", "pause": "is paused"}


def permissions(spec: TaskSpec) -> list[tuple[str, str]]:
    """The task's permissions, each as a topic and a sentence."""
    topics = {
        "agent": _agent,
        "network": _network,
        "secrets": _secrets,
        "files": _files,
        "results": _results,
        "gates": _gates,
        "limits": _limits,
        "when": _when,
    }
    return [
        (topic, words)
        for topic, describe in topics.items()
        for words in dict.fromkeys(describe(spec))
    ]


def _agent(spec: TaskSpec) -> Iterator[str]:
    if agent := spec.agent:
        model = f"the model {agent.model}" if agent.model else "its default model"
        turns = f", for at most {pluralize(agent.max_turns, 'turn')}" if agent.max_turns else ""
        yield f"Runs {PRESETS[agent.name].title} {agent.version} with {model}{turns}."
        yield "The model chooses the commands, and only these permissions limit them."


def _network(spec: TaskSpec) -> Iterator[str]:
    if not (spec.allow or spec.ask or any(server.url for server in spec.mcp.values())):
        yield "Cannot reach any host."
    yield from (f"May {_describe_rule(rule)}." for rule in spec.allow)
    yield from (f"Must ask to {_describe_rule(rule)}." for rule in spec.ask)
    yield from mcp_servers(spec)
    yield from (f"May never send {parse_rule(rule).text}." for rule in spec.deny)
    for entry in spec.narrow:
        rest = f"only {_joined(entry.allow)}" if entry.allow else "nothing"
        yield f"Once it has used {entry.secret or entry.host}, it may reach {rest}."
    for host in spec.leak_check.skip:
        yield f"What it sends to {'any host' if host == '*' else host} is not checked for keys."
    if response := _RESPONSES.get(spec.alarms.on_leak):
        yield f"If it tries to send a key, it {response}."
    if response := _RESPONSES.get(spec.alarms.on_denials):
        yield f"After {spec.alarms.denials} refused requests in a minute, it {response}."


def _describe_rule(entry: str | BodyRule) -> str:
    rule = parse_rule(entry)
    host = "any public host" if rule.host == "*" else rule.host.replace("*.", "any host under ")
    (scheme, port), *more = rule.scheme_ports
    if scheme == "tcp":
        return f"open raw connections to {host} on port {port}, which are not inspected"
    if rule.methods or rule.path or rule.body:
        return f"send {rule.text}"
    where = "" if more or port in (80, 443) else f" on port {port}"
    how = ", unencrypted" if scheme == "http" and not more else ""
    return f"send anything to {host}{where}{how}"


def _secrets(spec: TaskSpec) -> Iterator[str]:
    if not spec.secrets:
        yield "Uses no secret."
    yield from (f"May use {name}, without seeing its value." for name in spec.secrets)
    yield from spending(spec)


def _files(spec: TaskSpec) -> Iterator[str]:
    seen = "everything" if spec.read is None else _joined(spec.read) or "nothing"
    yield f"Reads {seen} in the workspace {spec.workspace}."
    if spec.write is None:
        yield "May change or delete any file there, except credentials such as .env."
    else:
        yield f"May change or delete {_joined(spec.write) or 'nothing'} there."
    if spec.sync == "live":
        yield "What it writes is saved at once, even if the run then fails."
    if spec.guardrails.files == "off":
        yield "The files that it writes are not checked."
    if spec.guardrails.read_first == "enforce":
        yield "A file that it replaces without having read it is not committed."


def _results(spec: TaskSpec) -> Iterator[str]:
    if deliver := spec.deliver:
        what = _joined([*(["its output"] if deliver.output else []), *deliver.files])
        to = "every channel" if deliver.to is None else _joined(deliver.to) or "nobody"
        when = "each success" if deliver.when == "always" else "a success that changed them"
        yield f"Sends {what} out of the sandbox, to {to}, after {when}."
    yield from (f"Fails unless it changes {path}." for path in spec.expect.changed)
    yield from (f"Fails unless {rule} succeeds." for rule in spec.expect.requests)
    if spec.expect.output is not None:
        yield f"Fails unless its output matches `{spec.expect.output}`."
    if spec.skip_on_exit:
        yield f"Counts as skipped if it exits with {spec.skip_on_exit}."


def _gates(spec: TaskSpec) -> Iterator[str]:
    if spec.gates.commit == "ask":
        yield "Must ask to commit its changes."
    yield _GATED[spec.gates.install].format("install packages")
    yield _GATED[spec.gates.pipe_to_shell].format("run a download in a shell")
    yield _GATED[spec.gates.bulk_delete].format("delete most of the workspace")
    for pattern, policy in spec.gates.commands.items():
        yield _GATED[policy].format(f"run `{pattern}`")


def _limits(spec: TaskSpec) -> Iterator[str]:
    time, memory = format_duration(spec.timeout), format_size(spec.memory)
    yield f"Runs for up to {time} with {memory} of memory, in the image {spec.image}."
    if spec.retries:
        yield f"Is tried up to {spec.retries + 1} times if it fails."


def _when(spec: TaskSpec) -> Iterator[str]:
    if schedule := Schedule.of(spec):
        yield f"{schedule.in_words} ({schedule.timezone}), and on request."
    elif spec.after:
        have = "have all" if len(spec.parents) > 1 else "has"
        yield f"Each time {_joined(spec.parents)} {have} succeeded, and on request."
    else:
        yield "Only on request." if spec.triggers == Triggers() else "On request."
    if spec.triggers.webhook:
        yield "Outsiders who have its webhook secret can start it, and hand it any data."
    if spec.triggers.files:
        yield f"Each time {_joined(spec.triggers.files)} changes, whoever changed it."
    if spec.params:
        yield f"Whoever starts it may set {_joined(spec.params)}, with no new approval."
    if spec.notify is not None:
        yield f"Notifies {_joined(spec.notify) or 'nobody'}."


def _joined(names: Iterable[str]) -> str:
    return ", ".join(names)
