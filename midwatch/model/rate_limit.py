"""A limit on the rate of requests, by the generic cell rate algorithm."""

BURST_SECONDS = 2


class RateLimiter:
    """Allows each name `per_second` requests, with a burst of BURST_SECONDS' worth."""

    def __init__(self, per_second: int) -> None:
        self._interval = 1 / per_second
        self._next_arrival: dict[str, float] = {}

    def allows(self, name: str, now: float) -> bool:
        """Count a request, unless it is refused. `now` is in seconds, from a monotonic clock."""
        arrival = max(self._next_arrival.get(name, now), now)
        if arrival - now > BURST_SECONDS - self._interval / 2:
            return False
        self._next_arrival[name] = arrival + self._interval
        return True
