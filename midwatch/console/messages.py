"""The services' messages as a page shows them: people by name, and links in place of commands."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import Protocol

from markupsafe import Markup

from midwatch.console.formatting import inline_code
from midwatch.model.access import Role

_KEY = re.compile(r"\bkey:([0-9a-f]{12})\b")
_ACTORS = {"midwatch": "Midwatch", "gate_timeout": "Midwatch", "policy": "the task's policy"}
_UNNAMED = {
    Role.OPERATOR: "an operator",
    Role.OWNER: "an owner",
    Role.DEVELOPER: "a developer",
    Role.BILLING: "a billing user",
}
_RUN, _TASK = r"(?P<run>[0-9a-hjkmnp-tv-z]{12})", r"(?P<task>[\w.-]+)"
# A phrase, the link's text, and its address. Commands that no page replaces stay as they are.
_LINKS = [
    (re.compile(phrase), text, address.split("/"))
    for phrase, text, address in (
        ("`midwatch runs`", "the Runs page", "runs"),
        ("`midwatch tasks`", "the Tasks page", "tasks"),
        ("`midwatch gates`", "the Gates page", "gates"),
        ("`midwatch tenant ls`", "the Tenants page", "tenants"),
        ("`midwatch files ls`", "the Files page", "files/{workspace}"),
        (r"`midwatch files log(?: [^`]+)?`", "the history", "files/{workspace}/history"),
        (f"`midwatch files pull DIR --run {_RUN}`", "its Files page", "runs/{run}/files"),
        (f"`midwatch (?:show|logs|audit --run) {_RUN}`", "its page", "runs/{run}"),
        (
            f"see it with `midwatch review {_TASK}`, then run `midwatch approve [^`]+`",
            "review and approve it",
            "tasks/{task}/review",
        ),
        (f"`midwatch (?:review|approve) {_TASK}`", "its review", "tasks/{task}/review"),
        (f"`midwatch deps {_TASK} --log`", "The task's page", "tasks/{task}"),
        (f"`midwatch run {_TASK} --pipeline`", "Run the pipeline, on its page,", "tasks/{task}"),
        (f"run `midwatch retry {_RUN}`", "retry the run that failed", "runs/{run}"),
        (f"run `midwatch backfill {_TASK} --cancel`", "cancel it", "tasks/{task}"),
        (f"with `midwatch run(?: {_TASK})?`", "from the task's page", "tasks/{task}"),
        (rf"(?<=\b[Rr]un ){_RUN}\b", "{run}", "runs/{run}"),
    )
]


class Url(Protocol):
    def __call__(self, *segments: str, **query: object) -> str: ...


def with_links(message: str, url: Url, **known: str | None) -> Markup:
    """`known` has the task and the workspace that the message is about, where there is one."""
    html = Markup()
    while matches := [(m, t, a) for phrase, t, a in _LINKS if (m := phrase.search(message))]:
        match, text, address = min(matches, key=lambda each: each[0].start())
        names = known | {name: value for name, value in match.groupdict().items() if value}
        segments = [names.get(s[1:-1]) if s.startswith("{") else s for s in address]
        target = url(*takewhile(bool, (segment or "" for segment in segments)))
        html += inline_code(message[: match.start()])
        html += Markup('<a href="%s">%s</a>') % (target, text.format_map(names))
        message = message[match.end() :]
    return html + inline_code(message)


def with_people(text: str, holder: Callable[[str], tuple[str | None, Role] | None]) -> str:
    """Each `key:ID (label)` becomes `label (role)`, or just the role if the key has no label."""
    for key_id in set(_KEY.findall(text)):
        if found := holder(key_id):
            label, role = found
            actor = f"key:{key_id} ({label})" if label else f"key:{key_id}"
            text = text.replace(actor, f"{label} ({role})" if label else _UNNAMED[role])
    return "the job" if re.fullmatch(f"run:{_RUN}", text) else _ACTORS.get(text, text)
