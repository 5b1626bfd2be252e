"""Reads how a workflow was started: what was typed, and whether a schedule fired."""

from dataclasses import replace

from temporalio import workflow
from temporalio.common import SearchAttributeKey
from temporalio.exceptions import ApplicationError

from midwatch.model.errors import Invalid
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.temporal_names import TASK_ATTRIBUTE, TENANT_ATTRIBUTE
from midwatch.model.runs.workflow_input import parse_request
from midwatch.model.units import format_time

_SCHEDULE = SearchAttributeKey.for_keyword("TemporalScheduledById")
_NOMINAL_TIME = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


def read_start(typed: object) -> Request:
    try:
        request = parse_request(typed)
    except Invalid as error:
        raise ApplicationError(str(error), type=error.code, non_retryable=True) from None
    info = workflow.info()
    attributes = info.typed_search_attributes
    set_attributes({TENANT_ATTRIBUTE: request.tenant, TASK_ATTRIBUTE: request.task})
    # A schedule that someone made by hand in Temporal counts as a manual start.
    is_ours = (attributes.get(_SCHEDULE) or "").startswith("midwatch:")
    fired_for = attributes.get(_NOMINAL_TIME) if is_ours else None
    return replace(
        request,
        queued_at=format_time(info.workflow_start_time),
        alarm_time=format_time(fired_for) if fired_for else None,
    )


def set_attributes(values: dict[str, str]) -> None:
    """Upsert those of these search attributes that the workflow does not have yet."""
    present = workflow.info().typed_search_attributes
    wanted = {SearchAttributeKey.for_keyword(name): value for name, value in values.items()}
    if missing := [key.value_set(v) for key, v in wanted.items() if present.get(key) != v]:
        workflow.upsert_search_attributes(missing)
