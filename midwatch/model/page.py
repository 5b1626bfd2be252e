"""One page of a list."""

from collections.abc import Callable
from typing import Generic, TypeVar

from typing_extensions import TypedDict

T = TypeVar("T")

PAGE_SIZE = 200
MAX_PAGE_SIZE = 1000


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: str | None  # Pass it as `after` for the page that follows; null on the last.


def page_of(items: list[T], limit: int, cursor: Callable[[T], str]) -> Page[T]:
    """Make a page from up to `limit + 1` items. The extra one only shows that more follow."""
    more = len(items) > limit
    return {"items": items[:limit], "next": cursor(items[limit - 1]) if more else None}
