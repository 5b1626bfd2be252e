"""What another tenant notices while one is greedy or a service hangs. `retention` runs these."""

import asyncio
import os
import shutil
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from benchmarks._bench import approved, seconds
from midwatch.model.errors import OverLimit
from midwatch.model.units import GiB, MiB
from midwatch.threads import in_thread

HANG_SECONDS = 10


def watch(neighbour, title, done):
    """Time a read and a write of another tenant, five times a second. Returns the longest."""
    taken = []
    while not taken or not done():
        task = {"task": {"command": f"echo {time.time()}"}}
        taken += [seconds(neighbour.runs.list), seconds(partial(neighbour.tasks.apply, task))]
        time.sleep(0.2)
    print(
        f"  {title:44} median {median(taken):.3f} s, longest {max(taken):.3f} s of {len(taken)}",
        flush=True,
    )
    return max(taken)


def watch_cases(stack, disk, greedy, neighbour):
    cases = Cases(stack, disk, greedy)
    longest = 0
    for case in (member for name, member in vars(Cases).items() if not name.startswith("_")):
        work = in_thread(partial(case, cases))
        longest = max(longest, watch(neighbour, case.__doc__, work.done))
        work.result()
    return longest


class Cases:
    def __init__(self, stack, disk, cli):
        self.stack, self.disk, self.cli, self.client = stack, disk, cli, cli.client

    def fill_the_disk(self):
        """A job fills the disk"""
        with self.disk.leaving(1 * GiB):
            assert self._run("for n in $(seq 16); do fallocate -l 64M $n; done; sleep 99")["reason"]

    def hang_dockerd(self):
        """dockerd hangs"""
        self._hang("docker")

    def hang_minio(self):
        """MinIO hangs"""
        self._hang("s3")

    def prune(self):
        """80 MiB of versions are pruned"""
        for _ in range(8):
            self.client.files.write("large", os.urandom(10 * MiB))
        self.client.files.prune("0s")

    def long_log(self):
        """A job prints 64 MiB"""
        assert self._run("head -c 64M /dev/urandom")["status"] == "succeeded"

    def large_skills(self):
        """Skills of 30 MiB are applied"""
        (skill := self.cli.folder / "skill").mkdir()
        for _ in range(3):
            (skill / "data").write_bytes(os.urandom(30 * MiB))
            self.client.tasks.apply({"large": {"command": "true", "skill": skill}})

    def many_tasks(self):
        """10,000 tasks are refused, and 800 applied"""
        for count in (10_000, 800):
            with suppress(OverLimit):
                self.client.tasks.apply({f"t{n}": {"command": f"echo {n}"} for n in range(count)})

    def many_waiting(self):
        """300 runs are asked for, due tomorrow"""
        tomorrow = datetime.now(UTC) + timedelta(days=1)
        self.waiting = [self.client.runs.start("task", at=tomorrow)["id"] for _ in range(300)]

    def long_polls(self):
        """300 long polls are held open"""
        url = f"{self.cli.env['MIDWATCH_URL']}/v1/tenants/{self.cli.tenant}/runs"
        key = {"Authorization": f"Bearer {self.cli.env['MIDWATCH_API_KEY']}"}

        async def poll():
            limits = httpx.Limits(max_connections=None)
            async with httpx.AsyncClient(headers=key, limits=limits, timeout=60) as http:
                polls = (http.get(f"{url}/{run}?wait=15") for run in self.waiting)
                return {reply.status_code for reply in await asyncio.gather(*polls)}

        assert asyncio.run(poll()) == {200, 429}

    def lose_temporal(self):
        """Temporal loses its database"""
        shutil.rmtree(data := Path(self.stack.status["data_dirs"]["temporal"]))
        data.mkdir()
        self.stack.restart("temporal")
        time.sleep(30)  # The worker starts the waiting runs' workflows again.

    def list_all(self):
        """All runs are listed"""
        self.cli("runs", "--json")

    def every_minute(self):
        """150 unapproved tasks are due every minute"""
        task = {"command": "true", "schedule": "* * * * *", "timezone": "UTC"}
        self.client.tasks.apply({f"t{n}": task for n in range(150)})
        time.sleep(75)
        self.client.tasks.apply({f"t{n}": {"command": "true"} for n in range(150)})

    def _run(self, command):
        approved(self.client, {"greedy": {"command": command}})
        return self.client.runs.wait(self.client.runs.start("greedy")["id"])

    def _hang(self, part):
        self.stack.kill(part, signal.SIGSTOP)
        time.sleep(HANG_SECONDS)
        self.stack.kill(part, signal.SIGCONT)
