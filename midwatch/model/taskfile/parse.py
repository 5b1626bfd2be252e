"""Reads a task file. Values stay the text that was typed, and every error names its line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from midwatch.model.errors import Invalid
from midwatch.model.names import check_name, nearest
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.validate import check_spec
from midwatch.model.taskfile.yaml_text import Document, Place, read_yaml

_TEXT_OR_LIST = ("command", "python", "node")  # The two forms differ in meaning.
_EXPECTED = {
    "string_type": "text; put it in quotes if it has a colon or brackets",
    "tuple_type": "a list, like [a, b]",
    "dict_type": "a mapping, like {NAME: value}",
    "model_type": "a mapping of keys to values",
    "int_parsing": "a whole number",
    "bool_parsing": "true or false",
    "decimal_parsing": "a number, like 2.50",
}


@dataclass(frozen=True)
class TaskEntry:
    spec: TaskSpec
    skill: str | None  # The folder, as typed.
    line: int


def parse_task_file(text: str, name: str) -> dict[str, TaskEntry]:
    document = read_yaml(text, name)
    top = document.value if isinstance(document.value, dict) else {}
    for key in top:
        if key != "tasks" and not key.startswith("x-"):
            raise document.error(
                (key,), f"unknown key `{key}`; tasks go under a top-level `tasks:`, by name."
            )
    if not isinstance(top.get("tasks"), dict):
        raise document.error(
            ("tasks",),
            "there is no `tasks:` with named tasks under it; `midwatch init` writes an example.",
        )
    return {task: _entry(document, task, body) for task, body in top["tasks"].items()}


def _entry(document: Document, name: str, body: Any) -> TaskEntry:
    here = ("tasks", name)
    if not isinstance(body, dict):
        raise document.error(here, f"the task {name} has no keys; give it at least a `command`.")
    keys = _normalize(body, TaskSpec)
    skill = keys.pop("skill", None)
    if not isinstance(skill, str | None):
        raise document.error((*here, "skill"), "`skill` must be the path of one folder.")
    try:
        check_name("task", name)
        spec = TaskSpec.model_validate(keys)
        check_spec(spec)
    except ValidationError as error:
        place, message = _explain(error.errors(), keys)
        raise document.error((*here, *place), message) from None
    except Invalid as error:
        raise document.error((*here, *_place_of(str(error), keys)), str(error)) from None
    return TaskEntry(spec, skill, document.line(here))


def _normalize(mapping: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Treat a blank key as omitted, and a single value as a list of one."""
    normalized = {}
    for key, value in mapping.items():
        field = model.model_fields.get(key)
        types = set(_types_in(field.annotation)) if field else set()
        if value is None and key in ("read", "write", "tools"):
            value = []  # Omitted, these grant everything, which a blank must not do.
        if value is None and (field or key == "skill"):
            continue
        if tuple in types and key not in _TEXT_OR_LIST and not isinstance(value, list):
            value = [value]
        normalized[key] = _normalize_within(value, types)
    return normalized


def _normalize_within(value: Any, types: set[type]) -> Any:
    section = next(filter(_is_section, types), None)
    if dict in types and isinstance(value, dict):  # Its keys are names that the user chose.
        if section:
            return {name: _normalize_sections(item or {}, section) for name, item in value.items()}
        return {name: "" if text is None else text for name, text in value.items()}
    return _normalize_sections(value, section) if section else value


def _normalize_sections(value: Any, section: type[BaseModel]) -> Any:
    if isinstance(value, list):
        return [_normalize_sections(item, section) for item in value]
    return _normalize(value, section) if isinstance(value, dict) else value


def _types_in(annotation: Any) -> Iterator[Any]:
    """Every type that an annotation mentions."""
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type):
        yield kind
    for argument in get_args(annotation):
        yield from _types_in(argument)


def _is_section(kind: type) -> bool:
    return issubclass(kind, BaseModel)


def _explain(errors: list[ErrorDetails], keys: dict[str, Any]) -> tuple[Place, str]:
    # A misspelt key also shows as a missing one, and a union reports each of its forms.
    order = {"extra_forbidden": 0, "value_error": 1, "missing": 2}
    error = min(
        errors, key=lambda f: (order.get(f["type"], 3), -len(_place_in_file(f["loc"], keys)))
    )
    place = _place_in_file(error["loc"], keys)
    key = ".".join(step for step in place if isinstance(step, str))
    if error["type"] == "extra_forbidden":
        known = _known_keys(place[:-1])
        return (
            place,
            f"unknown key `{place[-1]}`; the nearest known key is "
            f"`{nearest(str(place[-1]).lower(), known, 0)}`.",
        )
    if error["type"] == "missing":
        return place, f"`{error['loc'][-1]}` is missing; add it."
    if error["type"] == "value_error":
        return place, f"`{key}`: {error['msg'].removeprefix('Value error, ')}"
    expected = _EXPECTED.get(error["type"], error["msg"].removeprefix("Input should be "))
    return place, f"`{key}` must be {expected}."


def _place_in_file(location: Place, value: Any) -> Place:
    """The parts of pydantic's error location that are in the file, without its type names."""
    place = []
    for step in location:
        if step in (
            range(len(value))
            if isinstance(value, list)
            else value
            if isinstance(value, dict)
            else ()
        ):
            place.append(step)
            value = value[step]
    return tuple(place)


def _known_keys(place: Place) -> list[str]:
    model: type[BaseModel] = TaskSpec
    steps = (step for step in place if isinstance(step, str))
    for step in steps:
        types = list(_types_in(model.model_fields[step].annotation))
        model = next(filter(_is_section, types))
        if dict in types:
            next(steps)  # A name that the user chose.
    return [*model.model_fields, *(() if place else ("skill",))]


def _place_of(message: str, keys: dict[str, Any]) -> Place:
    """Locate an error message in the task: at the value that it quotes, or else at its key."""
    for key, value in keys.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, str) and (repr(item) in message or f"`{item}`" in message):
                return key, index
    return tuple(key for key in re.findall(r"`(\w+)`", message) if key in keys)[:1]
