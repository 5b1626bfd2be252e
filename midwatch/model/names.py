"""Names that users choose. They end up in URLs, workflow ids and object names."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from midwatch.model.errors import Invalid

DEFAULT_TENANT = "default"
ONE_OFF_PREFIX = "one-off-"
OWN_TENANT = "-"  # In a URL: the tenant of the key, or the default one for a key that has none.

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


def check_name(kind: str, name: str) -> str:
    """The name of a tenant, task, workspace, channel or image."""
    if not _NAME.fullmatch(name):
        raise Invalid(
            f"{name[:80]!r} is not a valid {kind} name; use up to 64 letters, digits, dots, "
            "hyphens and underscores, starting with a letter or digit."
        )
    return name


def check_variable(name: str) -> str:
    """The name of an environment variable, a parameter or a secret."""
    if not _VARIABLE.fullmatch(name):
        raise Invalid(
            f"{name[:80]!r} is not a valid variable name; use letters, digits and underscores, "
            "and do not start with a digit."
        )
    return name


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a typo of."""
    return next(iter(get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)
