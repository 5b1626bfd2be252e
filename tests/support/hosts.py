"""A host's heartbeat, with no worker behind it."""

from midwatch.model.runs.placement import HostCapacity
from midwatch.model.units import GiB
from midwatch.records import hosts


def beat(ctx, name="host", slots=8, fault=None):
    capacity = HostCapacity(name, 64 * GiB, slots, ["default"], False, ctx.now(), fault=fault)
    with ctx.db.write("hosts") as tx:
        hosts.put_heartbeat(tx, capacity)
