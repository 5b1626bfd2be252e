"""Prints the public surface of the installed Midwatch, one item a line.

A release's own Python runs this file, so it imports nothing from `tests`. Whatever may be left out
has a second line that ends in "optional", which disappears if the item becomes required.
"""

import inspect
from contextlib import suppress
from typing import get_args, get_type_hints
from unittest.mock import Mock

import typer
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import iter_route_contexts
from pydantic import TypeAdapter

import midwatch
from midwatch.api.app import create_app
from midwatch.cli.main import app as cli
from midwatch.settings import Settings


def surface():
    api = create_app(Mock(settings=Settings.model_construct()))
    settings = Settings.model_json_schema()
    return {
        *_routes(api.routes),
        *_openapi(api.openapi()),
        *_command("command midwatch", typer.main.get_command(cli)),
        *_schema("settings", settings, settings["$defs"]),
        *_package(),
    }


def _routes(routes, prefix=""):
    """Every route with its parameters, including those that the OpenAPI document leaves out."""
    for route in iter_route_contexts(routes):
        path = prefix + route.path
        if not getattr(route, "methods", None):
            yield f"mount {path}"
            yield from _routes(route.routes, path)
            continue
        dependant = getattr(route, "dependant", None)
        for method in route.methods:
            yield f"route {method} {path}"
            for field in get_flat_params(dependant) if dependant else ():
                info = field.field_info
                name = f"route {method} {path} {info.in_.value} {field.alias}"
                schema = TypeAdapter(info.annotation).json_schema()
                yield from _item(name, optional=not info.is_required())
                yield from _schema(name, schema, schema.get("$defs"))


def _openapi(document):
    """Request and response bodies. The task file's keys are those of the schema `TaskSpec`."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"route {method.upper()} {path}"
            bodies = {f"response {s}": r for s, r in operation["responses"].items() if s < "4"}
            if request := operation.get("requestBody"):
                bodies["body"] = request
                yield from _item(f"{route} body", optional=not request.get("required"))
            for name, body in bodies.items():
                yield f"{route} {name}"
                for media_type, content in body.get("content", {}).items():
                    yield from _schema(f"{route} {name} {media_type}", content.get("schema", {}))
    for name, schema in document["components"]["schemas"].items():
        yield f"schema {name}"
        yield from _schema(f"schema {name}", schema)


def _schema(name, schema, definitions=None):
    """Fields, types and enum values. The names of `definitions` are private, and are left out."""
    if not isinstance(schema, dict):
        return
    if target := schema.get("$ref", "").rpartition("/")[2]:
        if definitions:
            yield from _schema(name, definitions[target], definitions)
        else:
            yield f"{name} type {target}"
    if "type" in schema:
        yield f"{name} type {schema['type']}"
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{name} value {value}"
    for variant in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _schema(name, variant, definitions)
    yield from _schema(f"{name}[]", schema.get("items"), definitions)
    patterns = schema.get("patternProperties", {}).values()
    for values in (schema.get("additionalProperties"), *patterns):
        yield from _schema(f"{name}.*", values, definitions)
    for field, inner in schema.get("properties", {}).items():
        yield from _item(f"{name}.{field}", optional=field not in schema.get("required", ()))
        yield from _schema(f"{name}.{field}", inner, definitions)


def _command(name, command):
    if getattr(command, "invoke_without_command", True):  # Else it only groups subcommands.
        yield name
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        else:
            value = "" if parameter.is_flag else " VALUE"
            spellings = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        for item in (f"{name} {spelling}" for spelling in spellings):
            yield from _item(item, optional=not parameter.required)
            schema = TypeAdapter(parameter.type_descriptor.annotation).json_schema()
            yield from _schema(item, schema, schema.get("$defs"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def _package():
    for name in midwatch.__all__:
        yield f"python {name}"
        value = getattr(midwatch, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"python {name} code {value.code}"
            for base in value.__mro__[1:]:
                if base.__name__ in (*midwatch.__all__, "Exception"):
                    yield f"python {name} extends {base.__name__}"
    yield from _function("python Client", midwatch.Client)
    with midwatch.Client("http://127.0.0.1:0", "unused") as client:
        yield from _members("python Client", client)


def _members(name, owner):
    for member in dir(owner):
        if not member.startswith("_") or member in ("__enter__", "__exit__"):
            yield f"{name}.{member}"
            value = getattr(owner, member)
            if inspect.ismethod(value):
                yield from _function(f"{name}.{member}", value)
            elif type(value).__module__.startswith("midwatch."):
                yield from _members(f"{name}.{member}", value)


def _function(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        if not parameter.name.startswith("_"):
            item = f"{name}({parameter.name})"
            yield from _item(item, optional=parameter.default is not parameter.empty)
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{item} position {position}"
    with suppress(NameError):  # The type is imported only for mypy. OpenAPI has its fields.
        for field in _fields(get_type_hints(function).get("return")):
            yield f"{name} returns {field}"


def _fields(annotation):
    yield from getattr(annotation, "_fields", ())
    if hasattr(annotation, "__required_keys__"):
        yield from annotation.__annotations__
    for argument in get_args(annotation):
        yield from _fields(argument)


def _item(name, *, optional):
    return [name, f"{name} optional"] if optional else [name]


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
