"""Keeps real values out of prompts, where a model could be told to repeat them."""

import json
import re
from typing import Any

from midwatch.model.llm.calls import has_too_many_nodes

_FIELDS = frozenset({"messages", "prompt", "contents", "input", "inputs", "system", "instructions"})
# JSON may spell any letter of a name as an escape.
_SPELLED = ("".join(f"(?:{c}|\\\\u00(?i:{ord(c):x}))" for c in name) for name in sorted(_FIELDS))
_FIELD = re.compile(f'"(?:{"|".join(_SPELLED)})"\\s*:'.encode())


def has_prompt_field(body: bytes) -> bool:
    """Whether a prompt's field is named at any depth, even in JSON that cannot be read."""
    return _FIELD.search(body) is not None


def swap_outside(body: bytes, fake: str, real: str) -> bytes:
    """Swap outside prompt fields. Unparsable JSON is left alone: its prompts cannot be located."""
    if has_too_many_nodes(body):
        return body
    try:
        document = json.loads(body)
        swapped = _swapped(document, fake, real)
        return body if swapped == document else json.dumps(swapped).encode()
    except (ValueError, RecursionError):
        return body


def _swapped(value: Any, fake: str, real: str) -> Any:
    if isinstance(value, str):
        return value.replace(fake, real)
    if isinstance(value, list):
        return [_swapped(item, fake, real) for item in value]
    if not isinstance(value, dict):
        return value
    if _FIELDS.isdisjoint(value):
        return {key: _swapped(item, fake, real) for key, item in value.items()}
    # Fields next to a prompt, such as a history or tools, may reach the model too.
    return {k: real if v == fake and k not in _FIELDS else v for k, v in value.items()}
