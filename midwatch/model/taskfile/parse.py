"""Reads a task file. Values stay the text that was typed, and every error names its line."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from midwatch.model.errors import Invalid, MidwatchError
from midwatch.model.names import nearest
from midwatch.model.pipelines.graph import BadLink, Graph, check_no_cycle
from midwatch.model.pipelines.times import check_joins
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.faults import find_faults
from midwatch.model.taskfile.shapes import is_section, shape_of, types_in
from midwatch.model.taskfile.validate import check_task_name, spec_errors
from midwatch.model.taskfile.yaml_text import Document, Problem, Unreadable, in_order, read_yaml

# Opens a task's skill, and returns a check of the task against it. That gives warnings, or raises.
SkillCheck = Callable[[TaskSpec], list[str]]
OpenSkill = Callable[[str | None], SkillCheck]

_TEXT_OR_LIST = ("command", "python", "node")  # Here text is not a list of one.


@dataclass(frozen=True)
class TaskEntry:
    spec: TaskSpec
    skill: str | None  # The folder, as typed.


@dataclass
class TaskFile:
    names: list[str] = field(default_factory=list)
    entries: dict[str, TaskEntry] = field(default_factory=dict)  # The tasks with no error.
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def valid_entries(self) -> dict[str, TaskEntry]:
        if self.errors:
            raise Invalid("\n".join(map(str, self.errors)))
        return self.entries


def parse_task_file(text: str, name: str) -> dict[str, TaskEntry]:
    return examine(text, name, lambda _folder: lambda _spec: []).valid_entries()


def examine(text: str, name: str, open_skill: OpenSkill) -> TaskFile:
    """Find every error and warning, or the one error that stops the file from being read."""
    try:
        document = read_yaml(text, name)
    except Unreadable as error:
        return TaskFile(errors=[error.problem])
    bodies = _tasks(document)
    found = TaskFile([*bodies])
    for task, body in bodies.items():
        _add_task(found, document, task, body, open_skill)
    _check_links(found, document)
    found.errors, found.warnings = in_order(document.errors), in_order(found.warnings)
    return found


def _tasks(document: Document) -> dict[str, Any]:
    top = document.value if isinstance(document.value, dict) else {}
    unknown = [key for key in top if key != "tasks" and not key.startswith("x-")]
    for key in unknown:
        document.add_error(
            (key,), f"unknown key `{key}`; tasks go under a top-level `tasks:`, by name."
        )
    if isinstance(tasks := top.get("tasks"), dict):
        return tasks
    if tasks is not None:
        document.add_error(
            ("tasks",),
            f"`tasks` must be a mapping, not {shape_of(tasks)}; write it like "
            "{report: {command: ...}}.",
        )
    elif not unknown:
        document.add_error(
            ("tasks",),
            "there is no `tasks:` with named tasks under it; `midwatch init` writes an example.",
        )
    return {}


def _add_task(
    found: TaskFile, document: Document, name: str, body: Any, open_skill: OpenSkill
) -> None:
    here, errors_before = ("tasks", name), len(document.errors)
    try:
        check_task_name(name)
    except Invalid as error:
        document.add_error(here, str(error))
    if not isinstance(body, dict):
        what = "has no keys" if body is None else f"must be a mapping, not {shape_of(body)}"
        document.add_error(here, f"the task {name} {what}; give it at least a `command`.")
        return
    keys, check = _normalize(body, TaskSpec), None
    skill = keys.pop("skill", None)
    try:
        if not isinstance(skill, str | None):
            raise Invalid(f"`skill` must be one folder, not {shape_of(skill)}; give its path.")
        check = open_skill(skill)
    except MidwatchError as error:
        document.add_error((*here, "skill"), str(error))
    for fault in find_faults(keys, lambda spec: spec_errors(spec, *filter(None, [check]))):
        document.add_error((*here, *fault.place), fault.message)
    if check and len(document.errors) == errors_before:
        found.entries[name] = entry = TaskEntry(TaskSpec.model_validate(keys), skill)
        found.warnings += [document.problem((*here, "skill"), text) for text in check(entry.spec)]


def _check_links(found: TaskFile, document: Document) -> None:
    specs = {name: entry.spec for name, entry in found.entries.items()}
    parents = {name: [p for p in spec.parents if p in specs] for name, spec in specs.items()}
    for name, parent in ((name, p) for name, spec in specs.items() for p in spec.parents):
        if parent not in found.names:
            near = nearest(parent, set(found.names) - {name})
            remedy = f"did you mean {near}?" if near else "it must be applied from another."
            message = f"`after` names {parent}, which is not in this file; {remedy}"
            found.warnings.append(document.problem(("tasks", name, "after"), message))
    while True:
        try:
            check_no_cycle(parents.__getitem__, parents)
            return check_joins(Graph(parents), parents, specs.__getitem__, datetime.now(UTC))
        except BadLink as error:
            document.add_error(("tasks", error.task, "after"), str(error))
            parents[error.task] = []


def _normalize(mapping: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Treat a blank key as omitted, and a single value as a list of one."""
    normalized = {}
    for key, value in mapping.items():
        known = model.model_fields.get(key)
        types = set(types_in(known.annotation)) if known else set()
        if value is None and key in ("read", "write", "tools"):
            value = []  # Omitted, these grant everything, which a blank must not do.
        if value is None and (known or key == "skill"):
            continue
        if tuple in types and key not in _TEXT_OR_LIST and not isinstance(value, list):
            value = [value]
        normalized[key] = _normalize_within(value, types)
    return normalized


def _normalize_within(value: Any, types: set[type]) -> Any:
    section = next(filter(is_section, types), None)
    if dict in types and isinstance(value, dict):  # Its keys are names that the user chose.
        if section:
            return {name: _normalize_sections(item or {}, section) for name, item in value.items()}
        return {name: "" if text is None else text for name, text in value.items()}
    return _normalize_sections(value, section) if section else value


def _normalize_sections(value: Any, section: type[BaseModel]) -> Any:
    if isinstance(value, list):
        return [_normalize_sections(item, section) for item in value]
    return _normalize(value, section) if isinstance(value, dict) else value
