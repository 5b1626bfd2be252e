"""The JSON Schema of a task file, generated from the model that `apply` validates with."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from midwatch.model.task import TaskSpec


class _AsTyped(GenerateJsonSchema):
    """Accepts what the parser does: `8080` as text, one value for a list, and a blank key."""

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return {**super().str_schema(schema), "type": ["string", "number", "boolean"]}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        array = super().tuple_schema(schema)
        return {"anyOf": [array, array["items"]]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        mapping = super().dict_schema(schema)
        return {**mapping, "additionalProperties": _or_blank(mapping["additionalProperties"])}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return _or_blank(self.generate_inner(schema["schema"]))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def task_file_schema() -> dict[str, Any]:
    task = TaskSpec.model_json_schema(schema_generator=_AsTyped)
    sections = task.pop("$defs")
    task["title"] = "Task"
    task["properties"]["skill"] = {
        "type": ["string", "null"],
        "description": "A folder of code, relative to this file. The job reads it at /skill.",
    }
    for key, default in TaskSpec(command="true").model_dump(mode="json").items():
        if key != "command" and isinstance(default, str | int):
            task["properties"][key]["default"] = default
    return {
        "$schema": _AsTyped.schema_dialect,
        "title": "Midwatch task file",
        "type": "object",
        "required": ["tasks"],
        "properties": {
            "tasks": {"type": "object", "additionalProperties": {"$ref": "#/$defs/Task"}}
        },
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
        "$defs": {"Task": task, **sections},
    }


def _or_blank(schema: JsonSchemaValue) -> JsonSchemaValue:
    forms = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return {"anyOf": [*(form for form in forms if form != {"type": "null"}), {"type": "null"}]}
