"""Valid requests for every route, derived from the OpenAPI document."""

import json
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from midwatch.model.files import transfer

# Values by the name of a parameter or field, where its schema alone does not give a valid one.
VALID = {"tier": "small", "command": "true"}

_BY_TYPE = {"boolean": True, "integer": 1, "number": 1, "array": [], "null": None}
_EDGE_CASES = {
    "string": ["a\0", "a\ud800", "\N{SUPERSCRIPT TWO}", "9" * 5000],
    "integer": [-(2**70), 2**31, 2**70],
    "number": [1e308, float("nan")],
    "date-time": ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"],
}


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
        names = VALID | names
        given = {"path": {}, "query": {}, "header": {}}
        for parameter in self.operation.get("parameters", []):
            if parameter.get("required"):
                name = parameter["name"]
                given[parameter["in"]][name] = self._minimal(parameter["schema"], name, names)
        request = {
            "method": self.method,
            "url": self.path.format(**given["path"]),
            "params": given["query"],
            "headers": given["header"],
        }
        bodies = self.operation.get("requestBody", {}).get("content", {})
        if body := bodies.get("application/json"):
            request["json"] = self._minimal(body["schema"], "", names)
        elif transfer.MEDIA_TYPE in bodies:
            request["content"] = b"".join(transfer.encode([]))
        return request

    def edge_case_requests(self, names):
        """Requests that are valid except for one value that often breaks databases or encoders."""
        for parameter in self.operation.get("parameters", []):
            name, place = parameter["name"], parameter["in"]
            for value in self._edge_cases(parameter["schema"]) if name != "wait" else ():
                text = quote(str(value), safe="", errors="surrogatepass")
                request = self.request(names | {name: text} if place == "path" else names)
                if place == "query":
                    others = {k: v for k, v in request.pop("params").items() if k != name}
                    request["url"] += f"?{urlencode(others)}&{name}={text}"
                yield request
        body = self.operation.get("requestBody", {}).get("content", {}).get("application/json")
        for value in self._edge_cases(body["schema"], names) if body else ():
            request = self.request(names)
            del request["json"]
            request["headers"]["Content-Type"] = "application/json"
            yield request | {"content": json.dumps(value)}

    def _edge_cases(self, schema, names=None):
        schema = self.resolved(schema)
        for alternative in schema.get("anyOf", ()):
            yield from self._edge_cases(alternative, names)
        for key, field in schema.get("properties", {}).items():
            valid = self._minimal(schema, "", VALID | names)
            yield from (valid | {key: value} for value in self._edge_cases(field, names))
        if isinstance(values := schema.get("additionalProperties"), dict):
            valid = self._minimal(values, "", VALID | names)
            yield from ({key: valid} for key in _EDGE_CASES["string"])
        if items := schema.get("items"):
            yield from ([value] for value in self._edge_cases(items, names))
        yield from _EDGE_CASES.get(schema.get("format")) or _EDGE_CASES.get(schema.get("type"), ())

    def resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self.document["components"]["schemas"][name] if name else schema

    def _minimal(self, schema, name, names):
        schema = self.resolved(schema)
        if name in names:
            return names[name]
        if choices := schema.get("enum") or schema.get("examples"):
            return choices[0]
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            return self._minimal(alternatives[0], name, names)
        if schema.get("type") == "object":
            fields = schema.get("else", schema).get("required", [])
            return {key: self._minimal(schema["properties"][key], key, names) for key in fields}
        if schema.get("minItems"):
            return [self._minimal(schema["items"], name, names)]
        if schema.get("format") == "date-time":
            return "2025-01-01T00:00:00Z"
        return _BY_TYPE.get(schema.get("type"), "x")


def routes_of(document):
    return [
        Route(method.upper(), path, operation, document)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]
