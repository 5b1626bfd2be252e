"""Sound requests for every route, derived from the OpenAPI document."""

from dataclasses import dataclass

# Values by the name of a parameter or field, where its schema alone does not give a sound one.
SOUND = {"tier": "small", "command": "true"}

_BY_TYPE = {"boolean": True, "integer": 1, "number": 1, "array": [], "null": None}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    operation: dict
    document: dict

    def __str__(self):
        return f"{self.method} {self.path}"

    @property
    def path_names(self):
        return [p["name"] for p in self.operation.get("parameters", []) if p["in"] == "path"]

    def takes(self, name):
        parameters = self.operation.get("parameters", [])
        return any(p["name"] == name and p["in"] == "query" for p in parameters)

    def request(self, names):
        """Arguments for httpx. `names` gives parameters and fields their values."""
        names = SOUND | names
        given = {"path": {}, "query": {}, "header": {}}
        for parameter in self.operation.get("parameters", []):
            if parameter.get("required"):
                name = parameter["name"]
                given[parameter["in"]][name] = self._least(parameter["schema"], name, names)
        request = {
            "method": self.method,
            "url": self.path.format(**given["path"]),
            "params": given["query"],
            "headers": given["header"],
        }
        if body := self.operation.get("requestBody", {}).get("content", {}).get("application/json"):
            request["json"] = self._least(body["schema"], "", names)
        return request

    def resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self.document["components"]["schemas"][name] if name else schema

    def _least(self, schema, name, names):
        schema = self.resolved(schema)
        if name in names:
            return names[name]
        if choices := schema.get("enum") or schema.get("examples"):
            return choices[0]
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            return self._least(alternatives[0], name, names)
        if schema.get("type") == "object":
            fields = schema.get("required", [])
            return {key: self._least(schema["properties"][key], key, names) for key in fields}
        if schema.get("minItems"):
            return [self._least(schema["items"], name, names)]
        if schema.get("format") == "date-time":
            return "2025-01-01T00:00:00Z"
        return _BY_TYPE.get(schema.get("type"), "x")


def routes_of(document):
    return [
        Route(method.upper(), path, operation, document)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]
