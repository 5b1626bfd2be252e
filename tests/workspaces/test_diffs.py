import difflib
import random
import re

from hypothesis import given
from hypothesis import strategies as st

from midwatch.model.text.diffs import hunks

texts = st.lists(st.sampled_from("abcdefg"), max_size=30)


@given(texts, texts)
def test_a_difference_turns_the_old_text_into_the_new(old, new):
    made, at = [], 0
    for line in hunks(old, new):
        if header := re.match(r"@@ -(\d+)(,0)?", line):
            start = int(header[1]) - (not header[2])
            made, at = made + old[at:start], start
        elif line[0] == "+":
            made.append(line[1:])
        else:
            assert old[at] == line[1:]
            made, at = made + [old[at]] * (line[0] == " "), at + 1
    assert made + old[at:] == new


def test_a_text_made_to_be_slow_gets_a_coarse_difference_that_is_still_right(monkeypatch):
    searches, search = [], difflib.SequenceMatcher.find_longest_match
    monkeypatch.setattr(
        difflib.SequenceMatcher, "find_longest_match", lambda *a: searches.append(a) or search(*a)
    )
    old = [str(n % 100) for n in range(5000)]
    new = random.Random(1).sample(old, len(old))
    [_, *lines] = hunks(old, new)
    assert len(searches) < 20
    assert [line[1:] for line in lines if line[0] != "+"] == old
    assert [line[1:] for line in lines if line[0] != "-"] == new
