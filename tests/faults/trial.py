"""One fault in the middle of some runs, and all that must be true afterwards."""

from collections import Counter
from pathlib import Path

from tests.support import eventually
from tests.support.runs import containers_of, ledger_of, printed, slots_taken

# How many edges of a commit each step has at least; see fuse/sitecustomize.py.
EDGES = {
    "admit": 4,
    "provision": 4,
    "sync_in": 4,
    "issue_token": 4,
    "execute": 6,
    "sync_out": 4,
    "destroy": 4,
    "settle": 2,
}
SERVICES = ("temporal", "s3", "docker")
FUSE = {"PYTHONPATH": str(Path(__file__).with_name("fuse"))}

_JOB = 'for n in $(seq "$COUNT"); do echo "$n"; sleep 0.1; done; echo whole > "$MIDWATCH_RUN_ID"'


class Trial:
    def __init__(self, stack, client):
        self.stack, self.client, self.runs = stack, client, []
        [task] = client.tasks.apply({"job": {"command": _JOB, "params": {"COUNT": "0"}}})
        client.tasks.approve("job", task["digest"])

    def kill_worker(self, step, edge, runs=1):
        worker, fuse = self.stack.status["pids"]["worker"], self.stack.home / "fuse"
        fuse.write_text(f"{step} {edge}")
        started = self.start(runs, lines=10)
        eventually(lambda: self.stack.status["pids"]["worker"] != worker, timeout=120)
        assert not fuse.exists()
        return self.check(started, lines=10)

    def during_jobs(self, fault, runs=1):
        started = self.start(runs, lines=40)
        printed(self.client, started[0], "1\n")
        fault()
        return self.check(started, lines=40)

    def start(self, runs, lines):
        started = [self.client.runs.start("job", {"COUNT": str(lines)})["id"] for _ in range(runs)]
        self.runs += started
        return started

    def check(self, started, lines):
        client, stack = self.client, self.stack
        records = [client.runs.wait(run, timeout=200) for run in started]
        bills = Counter(event["data"].get("run") for event in ledger_of(stack))
        for record in records:
            run = record["id"]
            assert record["status"] == "succeeded", record
            output = [o.data for o in client.runs.output(run) if o.attempt == record["attempts"]]
            assert b"".join(output).split() == [b"%d" % n for n in range(1, lines + 1)]
            assert client.files.read(run) == b"whole\n"
            assert bills[run] == 1
            eventually(lambda run=run: containers_of(stack, run) == [])
        everything = client.runs.list()
        assert sorted(record["id"] for record in everything) == sorted(self.runs)
        # As many versions as runs, and each run has its own.
        assert sorted(record["version"] for record in everything) == [*range(1, len(self.runs) + 1)]
        assert len(list(client.files.log())) == len(self.runs)
        assert slots_taken(stack) == 0
        return records
