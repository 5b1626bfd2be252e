from datetime import UTC, datetime


class Clock:
    """Takes the place of `ctx.now`, and stands still until it is moved.

    It starts in the past, so that nothing stamped by the real clock looks stale to it.
    """

    def __init__(self):
        self.set("2025-01-15T12:00")

    def set(self, text):
        self.time = datetime.fromisoformat(text).replace(tzinfo=UTC)

    def __call__(self):
        return self.time
