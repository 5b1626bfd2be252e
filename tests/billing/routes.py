"""Sound requests for every route, derived from the OpenAPI document."""

import json
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from midwatch.model.files import transfer

# Values by the name of a parameter or field, where its schema alone does not give a sound one.
SOUND = {"tier": "small", "command": "true"}

_BY_TYPE = {"boolean": True, "integer": 1, "number": 1, "array": [], "null": None}
_AWKWARD = {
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
        bodies = self.operation.get("requestBody", {}).get("content", {})
        if body := bodies.get("application/json"):
            request["json"] = self._least(body["schema"], "", names)
        elif transfer.MEDIA_TYPE in bodies:
            request["content"] = b"".join(transfer.encode([]))
        return request

    def awkward_requests(self, names):
        """Sound requests but for one value each, of a kind that databases and encoders choke on."""
        for parameter in self.operation.get("parameters", []):
            name, place = parameter["name"], parameter["in"]
            for value in self._awkward(parameter["schema"]) if name != "wait" else ():
                text = quote(str(value), safe="", errors="surrogatepass")
                request = self.request(names | {name: text} if place == "path" else names)
                if place == "query":
                    others = {k: v for k, v in request.pop("params").items() if k != name}
                    request["url"] += f"?{urlencode(others)}&{name}={text}"
                yield request
        body = self.operation.get("requestBody", {}).get("content", {}).get("application/json")
        for value in self._awkward(body["schema"], names) if body else ():
            request = self.request(names)
            del request["json"]
            request["headers"]["Content-Type"] = "application/json"
            yield request | {"content": json.dumps(value)}

    def _awkward(self, schema, names=None):
        schema = self.resolved(schema)
        for alternative in schema.get("anyOf", ()):
            yield from self._awkward(alternative, names)
        for key, field in schema.get("properties", {}).items():
            sound = self._least(schema, "", SOUND | names)
            yield from (sound | {key: value} for value in self._awkward(field, names))
        if isinstance(values := schema.get("additionalProperties"), dict):
            sound = self._least(values, "", SOUND | names)
            yield from ({key: sound} for key in _AWKWARD["string"])
        if items := schema.get("items"):
            yield from ([value] for value in self._awkward(items, names))
        yield from _AWKWARD.get(schema.get("format")) or _AWKWARD.get(schema.get("type"), ())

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
