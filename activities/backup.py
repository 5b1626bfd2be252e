"""The activity that makes a regular backup."""

from functools import partial
from typing import Any

from temporalio import activity

from midwatch.activities.threads import blocking
from midwatch.model.schedules.backups import ACTIVITY, TRIES
from midwatch.service.admin import regular_backup
from midwatch.service.context import Context


class BackupActivities:
    def __init__(self, ctx: Context, host_id: str) -> None:
        self._take = partial(regular_backup.take, ctx, host_id)

    @activity.defn(name=ACTIVITY)
    async def back_up(self) -> Any:
        return await blocking(partial(self._take, last_try=activity.info().attempt >= TRIES))
