"""What a release offered is still offered. Additions pass."""

from tests.compatibility.surface import surface


def test_nothing_released_is_gone_or_has_become_required(release):
    released = set((release / "surface.txt").read_text().splitlines())
    lost = sorted(released - surface())
    assert not lost, "\n".join(["These were released, and are gone:", *lost])
