"""What the tests of every area share. The fixtures built on it are in tests/conftest.py."""

from tests.support.waiting import eventually

__all__ = ["eventually"]
