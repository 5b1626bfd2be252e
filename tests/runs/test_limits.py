"""Limits that only a stack with small ones can reach in a test."""

from contextlib import closing


def test_runaway_jobs_meet_their_limits_and_the_next_run_is_unharmed(new_stack, tmp_path):
    tiers = tmp_path / "tiers.toml"
    tiers.write_text('[power]\ndisk = "200MiB"\nstorage = "1MiB"\n')
    stack = new_stack(tiers_file=tiers, max_log="1MiB", max_processes=32)
    with closing(stack.new_tenant(tmp_path)) as midwatch:

        def run(command, code):
            record = midwatch("run", midwatch.task(command=command), json=True, code=code)
            return record, midwatch.client.runs.logs(record["id"])

        record, _ = run("yes > endless", 125)
        assert (record["reason"], record["version"]) == ("disk_limit", None)

        record, _ = run("head -c 2M /dev/urandom > large", 125)
        assert (record["reason"], record["version"]) == ("storage", None)
        assert "storage limit of 1MiB" in record["message"]

        forks = "import os, time\nwhile os.fork(): pass\ntime.sleep(60)"
        _, log = run(["python3", "-c", forks], 1)
        assert b"Resource temporarily unavailable" in log

        record, log = run("seq 1 1000000; echo the end", 0)
        assert log.startswith(b"1\n2\n")
        assert log.endswith(b"1000000\nthe end\n")
        assert 2**20 < len(log) < 2**20 + 70_000
        assert "The log passed 1MiB" in record["warnings"][0]

        assert run("ls -A | wc -l", 0)[1] == b"0\n"
