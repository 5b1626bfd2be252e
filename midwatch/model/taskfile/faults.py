"""Finds every fault of a task, although each rule stops at the first that it sees.

The value at fault is left out and the rules run again, until they find nothing new. A rule does not
say which value it refused: that is the smallest one without which its message goes away.
"""

import re
from collections.abc import Callable, Iterator, Set
from itertools import count, islice
from typing import Any

from pydantic import ValidationError

from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.shapes import Fault, explain, steps_in
from midwatch.model.taskfile.yaml_text import Place

Rules = Callable[[TaskSpec], list[str]]  # Gives the first message of each rule that fails.

_MAX_ROUNDS = 100
_MAX_TRIALS = 40  # At each level, in the search for the value at fault.


def find_faults(keys: dict[str, Any], rules: Rules) -> list[Fault]:
    search = _Search(keys, rules)
    for _ in range(_MAX_ROUNDS):
        if not search.advance():
            break
    return search.faults


class _Search:
    def __init__(self, keys: dict[str, Any], rules: Rules) -> None:
        self.faults: list[Fault] = []
        self._keys, self._rules = keys, rules
        self._removed: set[Place] = set()
        self._meant: set[str] = set()  # The known keys that misspelt ones probably stand for.
        self._stuck: set[str] = set()  # Messages that persist whatever value is removed.

    def advance(self) -> bool:
        """Deal with the faults that show now, and return whether there were any."""
        remaining = _without(self._keys, self._removed)
        try:
            spec = self._spec(remaining)
        except ValidationError as error:
            return self._remove_misshapen(explain(error.errors(), remaining))
        message = next((m for m in self._rules(spec) if m not in self._stuck), None)
        if message is None:
            return False
        place = self._culprit(message, (), self._keys)
        if not self._follows_from_a_removal(message, remaining):
            self.faults.append(Fault(place or self._named_in(message), message))
        if place:
            self._removed.add(place)
        else:
            self._stuck.add(message)
        return True

    def _spec(self, keys: dict[str, Any]) -> TaskSpec:
        stand_in = {"command": "true"} if ("command",) in self._removed else {}
        return TaskSpec.model_validate(keys | stand_in)

    def _remove_misshapen(self, found: list[Fault]) -> bool:
        first, places = not self._removed, set[Place]()
        for fault in found:
            place = self._as_typed(fault.place)
            if first:  # Later rounds only report the removed keys as missing.
                self.faults.append(fault)
            places.add(place[:-1] if place in self._removed else place)
            self._meant.update(filter(None, [fault.meant]))
        progress = bool(places - self._removed - {()})
        self._removed |= places
        return progress

    def _culprit(self, message: str, place: Place, value: Any) -> Place:
        """The innermost value below `place` without which the message goes away, or `place`."""
        steps = [step for step in steps_in(value) if (*place, step) not in self._removed]
        steps.sort(key=lambda step: _distance(message, step, value[step]))
        for step in steps[:_MAX_TRIALS]:
            if self._goes_away_without(message, (*place, step)):
                return self._culprit(message, (*place, step), value[step])
        return place

    def _goes_away_without(self, message: str, place: Place) -> bool:
        try:
            spec = self._spec(_without(self._keys, self._removed | {place}))
        except ValidationError:
            return False
        return message not in self._rules(spec)

    def _named_in(self, message: str) -> Place:
        named = [key for key in self._keys if _distance(message, key, self._keys[key])[0] < 2]
        return tuple(sorted(named, key=lambda k: _distance(message, k, self._keys[k]))[:1])

    def _follows_from_a_removal(self, message: str, remaining: dict[str, Any]) -> bool:
        """As when `schedule` lacks a time zone only because a wrong `timezone` was left out."""
        gone = self._meant - remaining.keys()
        for place in self._removed:
            key = tuple(place[:-1] if place and isinstance(place[-1], int) else place)
            if key and not _at(remaining, key):
                gone.add(str(key[-1]))
        return not gone.isdisjoint(re.findall(r"[`.](\w+)(?=`|: \S+`)", message))

    def _as_typed(self, place: Place) -> Place:
        """Undo the shift of list positions that the removals have caused."""
        typed: Place = ()
        for step in place:
            if isinstance(step, int):
                kept = (n for n in count() if (*typed, n) not in self._removed)
                step = next(islice(kept, step, None))
            typed = (*typed, step)
        return typed


def _without(value: Any, removed: Set[Place], place: Place = ()) -> Any:
    kept = {
        step: _without(value[step], removed, (*place, step))
        for step in steps_in(value)
        if (*place, step) not in removed
    }
    if isinstance(value, list):
        return list(kept.values())
    return kept if isinstance(value, dict) else value


def _at(value: Any, place: Place) -> Any:
    for step in place:
        value = value[step] if step in steps_in(value) else None
    return value


def _distance(message: str, step: str | int, value: Any) -> tuple[int, int]:
    """A sort key: keys that the message names come first, then values that it quotes."""
    if named := isinstance(step, str) and re.search(rf"[`.]{re.escape(step)}[`.]", message):
        return 0, named.start()
    return (1 if any(repr(text) in message for text in _texts(value)) else 2), 0


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for step in steps_in(value):
        yield from _texts(value[step])
