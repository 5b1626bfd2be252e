"""Every error that a user can meet. Its message is one sentence with cause and remedy."""

from typing import ClassVar


class MidwatchError(Exception):
    """The root of the tree. `code` names the kind of error in the API's replies."""

    code: ClassVar[str] = "error"


class Invalid(MidwatchError):
    """The input cannot be used as it is."""

    code = "invalid"


class Unauthenticated(MidwatchError):
    """No key was given, or it is not a live one."""

    code = "unauthenticated"


class Forbidden(MidwatchError):
    """The caller is known, but may not do this."""

    code = "forbidden"


class NotFound(MidwatchError):
    """The thing that was named does not exist."""

    code = "not_found"


class Conflict(MidwatchError):
    """The request is sound, but the present state rules it out."""

    code = "conflict"


class OverLimit(MidwatchError):
    """A limit of the tier, or of Midwatch itself, would be passed."""

    code = "over_limit"


class RateLimited(MidwatchError):
    """The caller sends requests faster than the API takes them."""

    code = "rate_limited"


class Unavailable(MidwatchError):
    """A part that Midwatch depends on is missing or does not answer. It may come back."""

    code = "unavailable"


class Damaged(MidwatchError):
    """Stored data fails its checks, or cannot be opened with the key at hand."""

    code = "damaged"


class Fenced(Conflict):
    """This attempt is no longer the run's current one, so nothing that it does may count."""

    code = "fenced"


class SandboxLost(MidwatchError):
    """The sandbox died, fell silent or broke the protocol."""

    code = "sandbox_lost"
