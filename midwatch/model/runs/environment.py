"""The environment variables of a job."""

from collections.abc import Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from midwatch.model.files.guardrails import INDEX_PATH
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_time

EVENT_NAME = "event"


def job_environment(
    spec: TaskSpec,
    run_id: str,
    attempt: int,
    params: Mapping[str, str],
    scheduled_for: datetime | None,
    date: str,
    has_event: bool = False,
) -> dict[str, str]:
    return {
        "TZ": spec.timezone or "UTC",
        **({} if spec.guardrails.files == "off" else {"MIDWATCH_FILE_INDEX": INDEX_PATH}),
        **spec.env,
        # Only declared names, even if the run was asked for under a revision that had more.
        **{name: params.get(name, default) for name, default in spec.params.items()},
        "MIDWATCH_RUN_ID": run_id,
        "MIDWATCH_ATTEMPT": str(attempt),
        "MIDWATCH_SCHEDULED_FOR": format_time(scheduled_for) if scheduled_for else "",
        "MIDWATCH_DATE": date,
        **({"MIDWATCH_EVENT_FILE": f"/midwatch/{EVENT_NAME}"} if has_event else {}),
    }


def date_in(zone: str | None, moment: datetime) -> str:
    return moment.astimezone(ZoneInfo(zone or "UTC")).date().isoformat()
