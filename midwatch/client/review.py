"""`client.reviews`."""

from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.review.types import Review


class Reviews(Namespace):
    def get(self, task: str) -> Review:
        """The task's newest revision, laid out to be read. Approve it by its `digest`."""
        return cast(Review, self._call("GET", "tasks", task, "review"))
