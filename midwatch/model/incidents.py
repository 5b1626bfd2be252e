"""Incidents: faults that have lasted, what each tenant is told of them, and when they end."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from typing_extensions import TypedDict

from midwatch.model.access import Tenant
from midwatch.model.health import Fault
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.notifications import Text

# One cause stops work in several ways, so all such faults are one incident. Any other fault is an
# incident of its own, whose topic is the name of its check.
WORK = "work"


class IncidentInfo(TypedDict):
    began_at: str
    ended_at: str | None
    cause: str


@dataclass(frozen=True)
class Alert:
    """The notification of an incident, for one tenant."""

    topic: str
    cause: str  # Any of the tenant's users may read it.
    title: str
    body: str


def alerts_for(tenant: Tenant, faults: Iterable[Fault], *, has_work: bool) -> list[Alert]:
    """The operator gets every fault, in detail. Other tenants get those that delay their work."""
    is_operator = tenant.name == DEFAULT_TENANT
    by_topic = defaultdict[str, list[Fault]](list)
    for fault in faults:
        if is_operator or (has_work and fault.concerns(tenant.id)):
            by_topic[_topic(fault)].append(fault)
    return [_alert(topic, each, is_operator) for topic, each in by_topic.items()]


def goes_on(tenant: Tenant, topic: str, faults: Sequence[Fault]) -> bool:
    """Whether these faults keep an incident open, even if the tenant has no work left."""
    if tenant.name == DEFAULT_TENANT:
        # A fault that stops work can hide a lesser one, as when the last good host fails too.
        return any(fault.stops_work or fault.check == topic for fault in faults)
    return any(fault.concerns(tenant.id) for fault in faults)


def ended_text(topic: str, cause: str, began_at: datetime, ended_at: datetime) -> Text:
    title = "Midwatch gets work done again" if topic == WORK else "A fault in Midwatch is over"
    period = f"from {began_at:%Y-%m-%d %H:%M} to {ended_at:%Y-%m-%d %H:%M} UTC"
    return title, f"The fault lasted {period}. It was: {cause}"


def _topic(fault: Fault) -> str:
    return WORK if fault.stops_work else fault.check


def _alert(topic: str, faults: Sequence[Fault], is_operator: bool) -> Alert:
    cause = " ".join(fault.summary for fault in faults)
    title = "Midwatch cannot get work done" if topic == WORK else "Midwatch needs its operator"
    rest = (
        [f"{fault.check}: {fault.finding.detail}" for fault in faults]
        if is_operator
        else ["Your runs are held up. The fault is not in your tasks; you will hear when it ends."]
    )
    return Alert(topic, cause, title, "\n\n".join([cause, *rest]))
