"""Whether retention levels the records off, and what a neighbour notices: `./dev bench retention`.

One tenant gets RUNS expired runs and a twentieth as many recent ones, as copies of one real run.
Another tenant reads and writes through the API: first while that one is greedy in each way of
`_neighbour.py`, and then while the stack's own worker removes the expired runs.
In a second round the recent ones expire too, with a fifth as many new ones as in the first.
"""

import sys
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from benchmarks._bench import approved
from benchmarks._neighbour import watch, watch_cases
from benchmarks.capacity import JOB, database_bytes
from midwatch.model.audit import chain
from midwatch.model.units import GiB, MiB, format_time
from midwatch.records import attempts, audit, egress, logs, retention, runs, snapshots, unused_blobs
from midwatch.service.batches import batches
from midwatch.storage.blobs import Blobs
from tests.support import services
from tests.support.small_disk import small_disk, stack_on

COPIED = (runs.runs, attempts.attempts, snapshots.snapshots, egress.run_egress)
COUNTED = (*COPIED, audit.audit, logs.log_segments, unused_blobs.unused_blobs)
RUNS_PER_LOG = 50
KEEP_ALL = "[power]\n[brief]\nmax_tasks = 1000\n"
KEEP = KEEP_ALL + 'keep_runs = "1s"\nkeep_versions = "1s"\n'


class History:
    """Writes copies of a real run with its attempt, snapshot and audit entries."""

    def __init__(self, ctx, run_id):
        self.ctx, self.rows = ctx, {}
        with ctx.db.read() as tx:
            self.tenant_id = runs.get(tx, run_id).tenant_id
            for table in COPIED:
                key = table.c.id if table is runs.runs else table.c.run_id
                self.rows[table, key.name] = tx.execute(sa.select(table).where(key == run_id)).all()
            linked = audit.page(tx, self.tenant_id, limit=100, run_id=run_id)
        self.entries = [entry for entry, _ in linked]

    def add(self, count, expires_in=timedelta()):
        blobs = Blobs(self.ctx.bucket, self.ctx.keyring, self.tenant_id)
        for numbers in batches(range(count), 2000):
            ended = self.ctx.now() + expires_in
            ids = [runs.new_id() for _ in numbers]
            segments = [logs.Segment(id_, 0, 5, 1, f"logs/{id_}") for id_ in ids[::RUNS_PER_LOG]]
            for segment in segments:
                blobs.put(segment.blob, b"done\n")
            with self.ctx.db.write(self.tenant_id) as tx:
                self._copy_rows(tx, ids, ended)
                self._copy_entries(tx, ids)
                for segment in segments:
                    logs.add(tx, segment)

    def expire_all(self):
        with self.ctx.db.write(self.tenant_id) as tx:
            ours = sa.update(runs.runs).filter_by(tenant_id=self.tenant_id)
            tx.execute(ours.values(finished_at=self.ctx.now()))

    def is_trimmed(self):
        """Whether no expired run or audit entry is left, nor any of their objects."""
        with self.ctx.db.read() as tx:
            before = self.ctx.now() - timedelta(seconds=1)
            return not (
                retention.expired_runs(tx, self.tenant_id, before, limit=1)
                or audit.expired(tx, self.tenant_id, before, limit=1)
                or unused_blobs.some(tx, self.tenant_id, limit=1)
            )

    def rows_stored(self):
        with self.ctx.db.read() as tx:
            return {
                table.name: tx.scalar(sa.select(sa.func.count()).select_from(table))
                for table in COUNTED
            }

    def _copy_rows(self, tx, ids, ended):
        for (table, key), rows in self.rows.items():
            copies = []
            for id_ in ids:
                own = {key: id_, "pipeline": id_, "workflow_id": f"bench:task:{id_}"}
                own |= {"sandbox_id": id_, "queued_at": ended, "finished_at": ended}
                copies += [{k: own.get(k, v) for k, v in row._asdict().items()} for row in rows]
            if copies:
                tx.execute(sa.insert(table), copies)

    def _copy_entries(self, tx, ids):
        mac, linked = self.ctx.keyring.of(self.tenant_id).mac, []
        head, when = audit.head(tx, self.tenant_id), format_time(self.ctx.now())
        for id_ in ids:
            for original in self.entries:
                entry = original | {"seq": head.seq + 1, "time": when, "run": id_}
                linked.append(chain.Linked(entry, chain.link_of(mac, head.state, entry)))
                head = chain.head_after(mac, entry["seq"], linked[-1].link)
        audit.append(tx, self.tenant_id, linked, head)


def report(title, stack, history):
    rows, used = history.rows_stored(), database_bytes(stack.status["data_dirs"]["records"])
    logs_left = len(list(stack.ctx.bucket.list(f"tenants/{history.tenant_id}/blobs/")))
    print(
        f"{title:20}{rows['runs']:9,} runs{sum(rows.values()):11,} rows"
        f"{used / MiB:8.1f} MiB of used pages{logs_left:7,} log objects",
        flush=True,
    )


def main(count=100_000):
    with TemporaryDirectory() as top, services.dockerd() as dockerd:
        (tiers := Path(top, "tiers.toml")).write_text(KEEP_ALL)
        with (
            small_disk(Path(top), 8 * GiB) as disk,
            stack_on(disk, dockerd, pool_size=0, tiers_file=tiers) as stack,
            closing(stack.new_tenant(Path(top), "brief")) as owner,
            closing(stack.new_tenant(Path(top))) as neighbour,
        ):
            client, longest = owner.client, 0
            approved(client, {"task": {"command": JOB}})
            history = History(stack.ctx, client.runs.wait(client.runs.start("task")["id"])["id"])
            print(f"Each run has {len(history.entries)} audit entries.")
            for number, expired in enumerate((count, count // 5), 1):
                history.expire_all()
                history.add(expired)
                history.add(count // 20, expires_in=timedelta(days=1))
                report(f"Round {number}, before", stack, history)
                if number == 1:
                    longest = watch_cases(stack, disk, owner, neighbour.client)
                tiers.write_text(KEEP)
                began = time.monotonic()
                longest = max(longest, watch(neighbour.client, "Retention", history.is_trimmed))
                print(f"  {time.monotonic() - began:.0f} s, with up to 60 s before the next pass")
                tiers.write_text(KEEP_ALL)
                report(f"Round {number}, after", stack, history)
            verified = client.audit.verify()
            assert verified["ok"], verified["problems"]
            print(f"The audit log verifies, with {verified['trimmed']:,} entries trimmed.")
    return 0 if longest < 1 else "A neighbour waited for over a second."


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
