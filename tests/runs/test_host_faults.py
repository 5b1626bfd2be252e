"""What a host reports about itself, and what the scheduler makes of it."""

from types import SimpleNamespace

from midwatch.model.errors import SandboxLost
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.units import GiB, TiB
from midwatch.records import disk_needs, hosts
from midwatch.service.attempts.executor import Executor
from midwatch.worker.host_heartbeat import HostHeartbeat
from tests.support import eventually
from tests.support.postgres import on_both_databases


def test_a_failed_start_is_the_hosts_fault_for_as_long_as_a_trial_start_fails_too(ctx):
    def create(_spec):
        if sandboxes.broken:
            raise SandboxLost("The sandbox did not start.")
        return SimpleNamespace(id="trial")

    def fault():
        heartbeat.beat()
        with ctx.db.read() as tx:
            [host] = hosts.seen_since(tx, began)
        return host.fault

    removed, began = [], ctx.now()
    sandboxes = SimpleNamespace(
        images=list, attached=list, create=create, remove=removed.append, broken=True
    )
    sandboxes.data_folder, sandboxes.last_start_failed = ctx.settings.home, True
    heartbeat = HostHeartbeat(Executor(ctx, "host", sandboxes, take_sandbox=None, gateway=None))
    assert eventually(fault) == "The sandbox did not start."
    sandboxes.broken = False
    eventually(lambda: fault() is None)
    assert "trial" in removed


@on_both_databases
def test_runs_whose_files_would_not_fit_together_take_turns(sim, ctx, tenant):
    first = sim.ask(tenant)
    with ctx.db.write(tenant.id) as tx:
        disk_needs.put(tx, sim[first], 6 * GiB)
        hosts.put_heartbeat(
            tx, HostCapacity("host", TiB, 9, ["default"], False, ctx.now(), disk=10 * GiB)
        )
    second = sim.ask(tenant)
    assert sim.running() == [first]
    sim.settle(first)
    assert sim.running() == [second]
