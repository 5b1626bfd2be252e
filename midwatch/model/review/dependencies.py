"""What a review says of a revision's declared packages."""

from collections.abc import Iterator

from midwatch.model.dependencies.declaration import Declaration
from midwatch.model.dependencies.parts import Part
from midwatch.model.review.flags import flag
from midwatch.model.review.types import Flag

_TITLES = {"python": "Python packages", "node": "Node packages", "programs": "programs"}
_MAX_NAMED = 30
_MAX_URLS = 20
_EXCERPT = 300
_FROM_URL = "Takes packages from this address."


def permissions(declaration: Declaration) -> Iterator[str]:
    for name, part in declaration.parts.items():
        source = f" of {part.source}" if part.source else ""
        origin = f" at {part.lock_origin[:_EXCERPT]}" if part.lock_origin else ""
        lock = f", as {part.lock} fixes them{origin}" if part.lock else ""
        texts = [each.text for each in part.requirements if each.is_package]
        yield f"Installs the {_TITLES[name]}{source}{lock}: {_some(texts) or 'none'}."
    yield "Their installers run in a sandbox with no workspace, and may download from any host."
    for secret in declaration.secrets:
        yield f"The installers may use {secret}, without seeing its value."


def flags(declaration: Declaration) -> Iterator[Flag]:
    for key, url in (("index", declaration.index), ("registry", declaration.registry)):
        if url:
            yield flag("from_url", f"dependencies.{key}", _FROM_URL, url)
    for part in declaration.parts.values():
        yield from _unpinned(part)
        from_urls = [each for each in part.requirements if each.from_url]
        for count, each in enumerate(from_urls[:_MAX_URLS], 1):
            message = _FROM_URL
            if count == _MAX_URLS < len(from_urls):
                message += f" So do {len(from_urls) - count} later lines."
            yield flag("from_url", each.place, message, each.text[:_EXCERPT], each.line)


def _unpinned(part: Part) -> Iterator[Flag]:
    found = [each for each in part.requirements if each.unpinned]
    for place in dict.fromkeys(each.place for each in found):
        here = [each for each in found if each.place == place]
        message = "Has no exact version, so the newest that fits is installed, and then kept."
        yield flag("unpinned", place, message, _some([each.text for each in here]), here[0].line)


def _some(texts: list[str]) -> str:
    more = f", and {len(texts) - _MAX_NAMED} more" if len(texts) > _MAX_NAMED else ""
    return ", ".join(text[:_EXCERPT] for text in texts[:_MAX_NAMED]) + more
