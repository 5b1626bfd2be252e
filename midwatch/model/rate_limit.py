"""A limit on the rate of requests, by the generic cell rate algorithm."""

BURST_SECONDS = 2


class Rates:
    """Lets each name go at `per_second`, and run ahead of that by BURST_SECONDS."""

    def __init__(self, per_second: int) -> None:
        self._step = 1 / per_second
        self._paid_until: dict[str, float] = {}

    def allows(self, name: str, now: float) -> bool:
        """Count a request, unless it is refused. `now` is in seconds, from a steady clock."""
        paid_until = max(self._paid_until.get(name, now), now)
        if paid_until - now > BURST_SECONDS - self._step / 2:
            return False
        self._paid_until[name] = paid_until + self._step
        return True
