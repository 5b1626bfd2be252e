from contextlib import closing
from decimal import Decimal

from midwatch.sandbox.engine import connect
from tests.billing.receivers import KEY, OpenMeter, listening
from tests.support import eventually
from tests.support.runs import containers_of, printed


def test_a_tenants_life_from_its_first_run_to_its_last_bill(new_stack, tiers_file, tmp_path):
    tiers_file.write_text("[tiny]\nruns_per_month = 3\nconcurrent_runs = 1\ncpus = 0.75\n")
    with listening(OpenMeter()) as openmeter:
        stack = new_stack(tiers_file=tiers_file, billing_url=openmeter.url, billing_key=KEY)
        with closing(stack.new_tenant(tmp_path, "tiny")) as midwatch:
            runs = midwatch.client.runs
            quick = midwatch.task(command="true")
            endless = midwatch.task(command="echo started; sleep 600")

            cancelled = runs.start(endless)["id"]
            printed(midwatch.client, cancelled, "started")
            (container,) = containers_of(stack, cancelled)
            with connect(stack.settings) as docker:
                limits = docker.inspect_container(container["Id"])["HostConfig"]
            assert limits["CpuQuota"] / limits["CpuPeriod"] == 0.75

            never_started, next_up = runs.start(quick)["id"], runs.start(quick)["id"]
            eventually(lambda: midwatch.client.usage.allowance()["runs"] == 3)
            refused = midwatch("run", quick, json=True, code=125)
            assert (refused["status"], refused["reason"]) == ("refused", "quota")
            runs.cancel(never_started)
            runs.cancel(cancelled)
            counted = [runs.wait(run) for run in (cancelled, next_up)]
            assert [run["status"] for run in counted] == ["cancelled", "succeeded"]
            (row,) = midwatch("usage", json=True)
            seconds = sum(Decimal(run["usage"]["sandbox_seconds"]) for run in counted)
            assert (row["runs"], Decimal(row["sandbox_seconds"])) == (2, seconds)

            last = runs.start(endless)["id"]
            printed(midwatch.client, last, "started")
            (container,) = containers_of(stack, last)
            stack.operator("tenant", "rm", midwatch.tenant)
            with connect(stack.settings) as docker:
                assert container["Id"] not in [c["Id"] for c in docker.containers(all=True)]

        eventually(lambda: last in [event["data"]["run"] for event in openmeter.events])
        eventually(lambda: stack.operator("billing", "status", json=True)["waiting"] == 0)
    pushed = [event["data"]["run"] for event in openmeter.events if event["type"] == "midwatch.run"]
    assert sorted(pushed) == sorted([cancelled, next_up, last])
