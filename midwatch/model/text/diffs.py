"""Diffs in bounded time, since the texts are untrusted."""

from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher

_CONTEXT = 3
_BUDGET = 1_000_000  # Line comparisons per diff, which take a few tenths of a second.
_BUDGET_PER_LINE = 20  # For longer texts.


def hunks(old: Sequence[str], new: Sequence[str], end: str = "") -> Iterator[str]:
    """A unified diff without its file headers. `end` is appended to each `@@` line."""
    same = _common_prefix_length(old, new)
    same_at_end = _common_prefix_length(old[same:][::-1], new[same:][::-1])
    skip, cut = max(0, same - _CONTEXT), max(0, same_at_end - _CONTEXT)
    old, new = old[skip : len(old) - cut], new[skip : len(new) - cut]
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        before = _range(skip + first[1], skip + last[2])
        after = _range(skip + first[3], skip + last[4])
        yield f"@@ -{before} +{after} @@{end}"
        for tag, old_from, old_to, new_from, new_to in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_from:old_to])
            if tag != "equal":
                yield from ("+" + line for line in new[new_from:new_to])


class _Matcher(SequenceMatcher[str]):
    """difflib takes quadratic time and worse. Past the budget, what is left counts as replaced."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        places = vars(self)["b2j"]
        self._costs = [1 + len(places.get(line, ())) for line in old]
        self._left = max(_BUDGET, _BUDGET_PER_LINE * len(old))

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._left -= sum(self._costs[alo:ahi])
        if self._left < 0:
            return Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _range(start: int, stop: int) -> str:
    length = stop - start
    return str(start + 1) if length == 1 else f"{start + bool(length)},{length}"


def _common_prefix_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
