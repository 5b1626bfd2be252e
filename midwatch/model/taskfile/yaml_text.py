"""YAML with no guessing of types: `NO`, `17:45` and `007` are text, as they were typed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from midwatch.model.errors import Invalid
from midwatch.model.units import MiB, format_size

Place = tuple[str | int, ...]

MAX_FILE_SIZE = 16 * MiB
# With every alias written out. A few nested aliases can stand for billions of values.
_MAX_VALUES, _MAX_TEXT = 1_000_000, 64 * MiB
_MAX_DEPTH = 20
_NULLS = ("", "~", "null")
_LITERAL_KEYS = frozenset({"env", "params", "command"})  # Below these even `null` is text.

# YAML reads a no-break space as a letter. In these positions, a plain space was meant.
_NBSP_AT_EDGE = re.compile(r"(?m)^ *\xa0|\xa0(?=#|$)")
_NBSP_IN_SYNTAX = re.compile(_NBSP_AT_EDGE.pattern + r"|^ *(?:-|[^\s:]+:)\xa0")


class Problem(NamedTuple):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.message}"


class Unreadable(Invalid):
    """An error after which the rest of the file cannot be read."""

    def __init__(self, name: str, line: int, message: str) -> None:
        self.problem = Problem(name, line, message)
        super().__init__(str(self.problem))


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    merged: dict[Place, Place] = field(default_factory=dict)  # Where `<<` took each key from.
    errors: list[Problem] = field(default_factory=list)

    def line(self, place: Place) -> int:
        typed: Place = ()
        for step in place:
            typed = (*typed, step)
            while typed in self.merged:
                typed = self.merged[typed]
        while typed and typed not in self.lines:
            typed = typed[:-1]
        return self.lines.get(typed, 1)

    def problem(self, place: Place, message: str) -> Problem:
        return Problem(self.name, self.line(place), message)

    def add_error(self, place: Place, message: str) -> None:
        self.errors.append(self.problem(place, message))


def in_order(problems: Iterable[Problem]) -> list[Problem]:
    """By line, and only once where several tasks share that line."""
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.line)


def read_yaml(text: str, name: str) -> Document:
    document = Document(name)
    _check_expanded_size(text, name)
    try:
        if "\xa0" in text:
            _check_no_break_spaces(text, name)
        nodes = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, name) from None
    except RecursionError:
        raise Unreadable(name, 1, "it is nested too deeply; flatten it.") from None
    if len(nodes) > 1:
        line = nodes[1].start_mark.line + 1
        document.errors.append(
            Problem(name, line, "a second document starts here; remove the `---`.")
        )
    document.value = _value(document, nodes[0], ()) if nodes else None
    return document


def _check_expanded_size(text: str, name: str) -> None:
    """Add up what the aliases stand for, without expanding them. libyaml does this quickly."""
    values = size = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    with suppress(yaml.YAMLError):  # The full parser explains it better.
        for event in yaml.parse(text, yaml.CBaseLoader):
            if isinstance(event, yaml.AliasEvent):
                more_values, more_size = anchored.get(event.anchor, (1, 0))
                values, size = values + more_values, size + more_size
            elif isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = 1, len(event.value)
                values, size = values + 1, size + len(event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values, size))
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values_before, size_before = opened.pop()
                anchored[anchor] = values - values_before, size - size_before
            if len(opened) > 2 * _MAX_DEPTH:
                return  # The full parser refuses this.
            if event.start_mark and (values > _MAX_VALUES or size > _MAX_TEXT):
                raise Unreadable(
                    name,
                    event.start_mark.line + 1,
                    "with its aliases written out, the "
                    f"file is over the limit of {_MAX_VALUES:,} values or "
                    f"{format_size(_MAX_TEXT)}; put long text in a file of the skill.",
                )


def _check_no_break_spaces(text: str, name: str) -> None:
    """Refuse no-break spaces in indentation or syntax, as in text copied from a web page."""
    for start, end, pattern in _unquoted_ranges(text):
        if match := pattern.search(text[start:end]):
            lines = text[: start + match.end()].split("\n")
            raise Unreadable(
                name,
                len(lines),
                f"character {len(lines[-1])} is a no-break space "
                "(U+00A0); replace it with a plain space, or quote the value that it belongs to.",
            )


def _unquoted_ranges(text: str) -> Iterator[tuple[int, int, re.Pattern[str]]]:
    """Each plain scalar, then any text that fails to scan, with the pattern to search it for."""
    end, value_line = 0, None
    try:
        for token in yaml.scan(text, yaml.BaseLoader):
            start, end = token.start_mark, token.end_mark.index
            if isinstance(token, yaml.ScalarToken) and token.plain:
                yield (
                    start.index,
                    end,
                    _NBSP_AT_EDGE if start.line == value_line else _NBSP_IN_SYNTAX,
                )
            value_line = start.line if isinstance(token, yaml.ValueToken) else None
    except yaml.MarkedYAMLError as error:
        if error.problem_mark:
            yield end, error.problem_mark.index + 1, _NBSP_IN_SYNTAX


def _value(document: Document, node: yaml.Node, place: Place) -> Any:
    document.lines.setdefault(place, node.start_mark.line + 1)
    if len(place) > _MAX_DEPTH or len(document.lines) > _MAX_VALUES:
        message = "this is too large or refers to itself; write it out plainly."
        raise Unreadable(*document.problem(place, message))
    # Check the source text: the parser drops a lone `!`, which would invert `! grep x`.
    if node.start_mark.buffer and node.start_mark.buffer[node.start_mark.pointer] == "!":
        document.add_error(place, "YAML takes a leading `!` as a tag; put the value in quotes.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(document, item, (*place, n)) for n, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _mapping(document, node, place)
    nulls = _NULLS[:1] if _LITERAL_KEYS.intersection(place[2:3]) else _NULLS
    return None if not getattr(node, "style", None) and node.value in nulls else node.value


def _mapping(document: Document, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            message = "a key must be text, not a list or a mapping; write a name here."
            document.errors.append(Problem(document.name, line, message))
        elif key.value in own:
            first = document.line((*place, key.value))
            message = f"`{key.value}` is given twice (first on line {first}); keep one."
            document.errors.append(Problem(document.name, line, message))
        else:
            document.lines[*place, key.value] = line
            own[key.value] = _value(document, value, (*place, key.value))
    shared = own.pop("<<", [])
    for index, other in enumerate(shared if isinstance(shared, list) else [shared]):
        if not isinstance(other, dict):
            document.add_error((*place, "<<"), "`<<` takes an alias of a mapping, like *name.")
            continue
        origin = (*place, "<<", index) if isinstance(shared, list) else (*place, "<<")
        document.merged |= {(*place, name): (*origin, name) for name in other.keys() - own.keys()}
        own = other | own
    return own


def _syntax_error(error: yaml.YAMLError, text: str, name: str) -> Unreadable:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        unclosed = "end of stream" in str(error.problem) or "flow" in str(error.context)
        mark = (unclosed and error.context_mark) or error.problem_mark
        number, cause = mark.line, str(error.problem)
    else:
        number, cause = text.count("\n", 0, getattr(error, "position", 0)), "a control character"
    line = text.split("\n")[number]
    if "'\\t'" in cause:
        remedy = "YAML takes no tabs here, so use spaces"
    elif line.startswith("```"):
        remedy = "remove the Markdown fence around the file"
    elif "alias" in str(error) and "*" in line:
        remedy = "put a value that starts with * in quotes"
    else:
        remedy = "check the indentation, and put a value with `: ` or a leading symbol in quotes"
    return Unreadable(name, number + 1, f"this is not valid YAML ({cause}); {remedy}.")
