"""A transfer reads the same however the network cuts it up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midwatch.model.errors import Invalid
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.transfer import BLOCK, Decoder, Item, encode

ITEMS = [
    (Item(Entry(name, Kind.FILE, 0o644, 0)), content)
    for name, content in {b"a": [b"1", b"22"], b"b": [], b"c": [b"x" * BLOCK, b"y"]}.items()
]
BODY = b"".join(encode(ITEMS))
PLACES = st.integers(0, 300) | st.integers(0, len(BODY)) | st.integers(len(BODY) - 30, len(BODY))


def decoded(pieces):
    return [(item, list(content)) for item, content in Decoder(pieces)]


@given(st.lists(PLACES))
def test_pieces_of_any_size_give_the_same_files(cuts):
    cuts.sort()
    ranges = zip([0, *cuts], [*cuts, len(BODY)], strict=True)
    assert decoded(BODY[start:end] for start, end in ranges) == ITEMS


@given(PLACES.filter(lambda place: place < len(BODY)))
def test_a_body_that_ends_early_is_refused(end):
    with pytest.raises(Invalid, match="cut off"):
        decoded([BODY[:end]])
