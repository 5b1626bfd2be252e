"""Turns pydantic's errors about a task's keys into sentences, each with its place in the task."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from midwatch.model.names import nearest
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.yaml_text import Place

# By the first word of pydantic's error type: what is expected, and an example of it.
_EXPECTED = {
    "string": ("text", '"a value"'),
    "tuple": ("a list", "[a, b]"),
    "dict": ("a mapping", "{NAME: value}"),
    "model": ("a mapping", "{key: value}"),
    "int": ("a whole number", "3"),
    "bool": ("true or false", "true"),
    "decimal": ("a number", "2.50"),
}
_SHAPES = {list: "a list", dict: "a mapping", type(None): "blank"}


class Fault(NamedTuple):
    place: Place
    message: str
    meant: str | None = None  # For an unknown key, the known one that is nearest.


def explain(errors: list[ErrorDetails], keys: dict[str, Any]) -> list[Fault]:
    """One fault for each wrong value, although a union reports each of its forms."""
    by_place: dict[Place, list[ErrorDetails]] = {}
    for error in errors:
        absent = error["loc"][-1:] if error["type"] == "missing" else ()
        by_place.setdefault(_place_in_file(error["loc"], keys) + absent, []).append(error)
    containers = {place[:length] for place in by_place for length in range(len(place))}
    faults = [_fault(place, found) for place, found in by_place.items() if place not in containers]
    misspelt = {(*fault.place[:-1], fault.meant) for fault in faults}
    return [
        fault
        for fault in faults
        if fault.place not in misspelt or by_place[fault.place][0]["type"] != "missing"
    ]


def types_in(annotation: Any) -> Iterator[Any]:
    """Every type that an annotation mentions."""
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type):
        yield kind
    for argument in get_args(annotation):
        yield from types_in(argument)


def is_section(kind: type) -> bool:
    return issubclass(kind, BaseModel)


def steps_in(value: Any) -> list[Any]:
    """The positions of a list, or the keys of a mapping."""
    if isinstance(value, list):
        return list(range(len(value)))
    return list(value) if isinstance(value, dict) else []


def shape_of(value: Any) -> str:
    return _SHAPES.get(type(value)) or repr(str(value)[:80])


def _fault(place: Place, errors: list[ErrorDetails]) -> Fault:
    key = ".".join(step for step in place if isinstance(step, str))
    by_type = {error["type"]: error for error in errors}
    if "extra_forbidden" in by_type:
        meant = nearest(str(place[-1]).lower(), _known_keys(place[:-1]), 0)
        message = f"unknown key `{place[-1]}`; the nearest known key is `{meant}`."
        return Fault(place, message, meant)
    if "missing" in by_type:
        return Fault(place, f"`{place[-1]}` is missing; add it.")
    subject = f"each entry of `{key}`" if place and isinstance(place[-1], int) else f"`{key}`"
    value = errors[0]["input"]
    if error := by_type.get("value_error"):
        message = error["msg"].removeprefix("Value error, ")
        if type(value) in _SHAPES and message.startswith(repr(str(value))):  # A size or duration.
            remedy = message.partition("; ")[2]
            return Fault(place, f"{subject} must be one value, not {shape_of(value)}; {remedy}")
        return Fault(place, f"`{key}`: {message}" if key else message)
    examples = dict(map(_expected, errors))
    example = " or ".join(filter(None, examples.values()))
    remedy = f"write it like {example}" if example else "change it"
    return Fault(
        place, f"{subject} must be {' or '.join(examples)}, not {shape_of(value)}; {remedy}."
    )


def _expected(error: ErrorDetails) -> tuple[str, str]:
    if error["type"] == "model_type" and (name := error.get("ctx", {}).get("class_name")):
        for section in _sections(TaskSpec):
            if section.__name__ == name:
                return "a mapping", "{" + f"{next(iter(section.model_fields))}: ..." + "}"
    own_words = error["msg"].removeprefix("Input should be ")
    return _EXPECTED.get(error["type"].partition("_")[0], (own_words, ""))


def _sections(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for field in model.model_fields.values():
        for section in filter(is_section, types_in(field.annotation)):
            yield section
            yield from _sections(section)


def _place_in_file(location: Place, value: Any) -> Place:
    """The parts of pydantic's error location that are in the file, without its type names."""
    place = []
    for step in location:
        if step in steps_in(value):
            place.append(step)
            value = value[step]
    return tuple(place)


def _known_keys(place: Place) -> list[str]:
    model: type[BaseModel] = TaskSpec
    user_named = False  # The next step is a name that the user chose, and not a key.
    for step in place:
        if isinstance(step, str) and not user_named:
            types = list(types_in(model.model_fields[step].annotation))
            model, user_named = next(filter(is_section, types)), dict in types
        else:
            user_named = False
    return [*model.model_fields, *(() if place else ("skill",))]
