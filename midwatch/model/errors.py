"""Every error that a user can see. Its message is one sentence with cause and remedy."""

from typing import ClassVar


class MidwatchError(Exception):
    """The base class. `code` names the kind of error in the API's replies."""

    code: ClassVar[str] = "error"


class Invalid(MidwatchError):
    """The input cannot be used as it is."""

    code = "invalid"


class Unauthenticated(MidwatchError):
    """The API key is missing, unknown or revoked."""

    code = "unauthenticated"


class Forbidden(MidwatchError):
    """The caller is known, but may not do this."""

    code = "forbidden"


class NotFound(MidwatchError):
    """The thing that was named does not exist."""

    code = "not_found"


class Conflict(MidwatchError):
    """The request is valid, but the current state does not allow it."""

    code = "conflict"


class OverLimit(MidwatchError):
    """A limit of the tier, or of Midwatch itself, would be exceeded."""

    code = "over_limit"


class RateLimited(MidwatchError):
    """The caller sends requests faster than the API takes them."""

    code = "rate_limited"


class Unavailable(MidwatchError):
    """A service that Midwatch depends on is missing or does not answer. A retry may succeed."""

    code = "unavailable"


class Damaged(MidwatchError):
    """Stored data fails its integrity checks, or cannot be decrypted with this key."""

    code = "damaged"


class Fenced(Conflict):
    """This attempt is no longer the run's current one, so its writes are refused."""

    code = "fenced"


class SandboxLost(MidwatchError):
    """The sandbox died, stopped responding or broke the protocol."""

    code = "sandbox_lost"
