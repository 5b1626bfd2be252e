"""The ledger's events and their amounts. All arithmetic is exact: no floats are used."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

from midwatch.model.billing.usage import CloudEvent, Quantities
from midwatch.model.units import GiB, format_money, format_seconds, format_time

RUN = "midwatch.run"
STORAGE = "midwatch.storage"
FORMAT = 1

_GIB_SECOND_PLACES = 13  # Enough for milliseconds times any whole number of MiB.


@dataclass(frozen=True)
class Amounts:
    runs: int = 0
    sandbox_ms: int = 0
    gib_seconds: Decimal = Decimal()
    peak_storage_bytes: int = 0
    egress_bytes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    model_cost: Decimal = Decimal()
    shared_model_cost: Decimal = Decimal()

    def __add__(self, other: Self) -> Self:
        sums = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))
        peak = max(self.peak_storage_bytes, other.peak_storage_bytes)
        return replace(type(self)(*sums), peak_storage_bytes=peak)

    def dump(self) -> Quantities:
        return {
            "runs": self.runs,
            "sandbox_seconds": format_seconds(self.sandbox_ms),
            "gib_seconds": f"{self.gib_seconds.normalize():f}",
            "peak_storage_bytes": self.peak_storage_bytes,
            "egress_bytes": self.egress_bytes,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "model_cost_usd": format_money(self.model_cost),
            "shared_model_cost_usd": format_money(self.shared_model_cost),
        }

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            runs=data["runs"],
            sandbox_ms=int(Decimal(data["sandbox_seconds"]).scaleb(3)),
            gib_seconds=Decimal(data["gib_seconds"]),
            peak_storage_bytes=data["peak_storage_bytes"],
            egress_bytes=data["egress_bytes"],
            input_tokens=data["input_tokens"],
            output_tokens=data["output_tokens"],
            model_cost=Decimal(data["model_cost_usd"]),
            shared_model_cost=Decimal(data["shared_model_cost_usd"]),
        )


@dataclass(frozen=True)
class Event:
    """One row of the ledger. It copies the tenant's details, because it may outlive the tenant."""

    id: str
    type: str
    time: datetime  # Decides the day and the month that it counts in.
    tenant_id: str
    tenant: str
    billing_id: str | None
    tier: str
    amounts: Amounts
    task: str | None = None
    run_id: str | None = None

    def as_cloud_event(self) -> CloudEvent:
        return {
            "specversion": "1.0",
            "id": self.id,
            # Source and id together identify an event, and tenant ids are globally unique.
            "source": f"/midwatch/tenants/{self.tenant_id}",
            "type": self.type,
            "subject": self.tenant,
            "time": format_time(self.time),
            "datacontenttype": "application/json",
            "data": {
                "format": FORMAT,
                "tenant_id": self.tenant_id,
                "billing_id": self.billing_id,
                "tier": self.tier,
                "task": self.task,
                "run": self.run_id,
                **self.amounts.dump(),
            },
        }


def gib_seconds(memory: int, milliseconds: int) -> Decimal:
    """Reserved memory multiplied by time."""
    scaled = Fraction(memory * milliseconds * 10**_GIB_SECOND_PLACES, GiB * 1000)
    return Decimal(round(scaled)).scaleb(-_GIB_SECOND_PLACES)
