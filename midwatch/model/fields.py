"""Field types for the documents that people write: task files and tiers."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Annotated, TypeVar

from pydantic import AfterValidator, AwareDatetime, PlainSerializer, PlainValidator

from midwatch.model.errors import Invalid
from midwatch.model.names import check_variable
from midwatch.model.units import format_duration, format_size, parse_duration, parse_size

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_INDEX_URL = re.compile(r"https?://(?:([\w.%:~+-]+)@)?[\w.-]+(?::\d{1,5})?(?:/[!-~]*)?", re.ASCII)


def rule(check: Callable[[_In], _Out]) -> Callable[[_In], _Out]:
    """Make one of our checks a validator, so that pydantic adds the place to its message."""

    def validate(value: _In) -> _Out:
        try:
            return check(value)
        except Invalid as error:
            raise ValueError(str(error)) from None

    return validate


def _duration(value: object) -> timedelta:
    return value if isinstance(value, timedelta) else parse_duration(str(value))


def _size(value: object) -> int:
    return value if type(value) is int and value >= 0 else parse_size(str(value))


def _text(value: str) -> str:
    if "\0" in value or value != value.encode(errors="replace").decode():
        raise Invalid("it holds a NUL character or half a surrogate pair; remove that.")
    return value


def _index_url(value: str) -> str:
    if not (match := _INDEX_URL.fullmatch(value.strip())):
        raise Invalid("it is not a URL; write it like https://packages.example.com/simple.")
    if ":" in (match[1] or ""):
        raise Invalid("it has a password; store that as a secret, for `dependencies.secret`.")
    return match[0]


def _instant(value: datetime) -> datetime:
    if not 1970 <= value.year < 9000:
        raise Invalid("that year is out of range; check it.")
    return value


Instant = Annotated[AwareDatetime, AfterValidator(rule(_instant))]
Duration = Annotated[
    timedelta,
    PlainValidator(rule(_duration), json_schema_input_type=str),
    PlainSerializer(format_duration, return_type=str),
]
Size = Annotated[
    int,
    PlainValidator(rule(_size), json_schema_input_type=str),
    PlainSerializer(format_size, return_type=str),
]
Text = Annotated[str, AfterValidator(rule(_text))]
IndexUrl = Annotated[str, AfterValidator(rule(_index_url))]
Variable = Annotated[str, AfterValidator(rule(check_variable))]
