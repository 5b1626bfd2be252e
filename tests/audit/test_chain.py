import pytest
import sqlalchemy as sa

from midwatch.model.errors import Invalid
from midwatch.records.audit import audit as entries
from midwatch.records.audit import heads
from midwatch.service.audit import audit_entries, audit_log, verification
from midwatch.service.tenants import accounts
from midwatch.storage import layout


class AuditLog:
    """A log of ten entries, and ways to tamper with it in the database without the key."""

    def __init__(self, ctx, operator, name):
        self.ctx, self.operator = ctx, operator
        self.tenant = accounts.create(ctx, operator, name, "power")
        self.append(9)

    def append(self, count=1):
        odd = {"text": "é\0\n\U0001f600", "numbers": {10: 0.1, 9: (1, None)}}
        with self.ctx.db.write(self.tenant.id) as tx:
            audit_log.record_many(self.ctx, tx, self.tenant.id, "ada", [("note", odd)] * count)

    def sql(self, *statements):
        with self.ctx.db.write(self.tenant.id) as tx:
            for statement in statements:
                bound = sa.text(statement.replace("WHERE", "WHERE tenant_id = :tenant AND"))
                tx.execute(bound, {"tenant": self.tenant.id})

    def snapshot(self):
        """Returns a function that rolls the log in the database back to its present state."""
        with self.ctx.db.read() as tx:
            kept = {t: tx.execute(sa.select(t)).mappings().all() for t in (entries, heads)}

        def roll_back():
            with self.ctx.db.write(self.tenant.id) as tx:
                for table, rows in kept.items():
                    tx.execute(sa.delete(table))
                    tx.execute(sa.insert(table), [dict(row) for row in rows])

        return roll_back

    def verify(self, head=None):
        return verification.verify(self.ctx, self.operator, self.tenant.name, head)

    def problems(self, head=None):
        result = self.verify(head)
        assert result["ok"] == (not result["problems"])
        return [problem["message"] for problem in result["problems"]]


@pytest.fixture
def chain(ctx, operator):
    return AuditLog(ctx, operator, "acme")


def altered(*numbers):
    return [f"Entry {seq} was altered, moved, or written after a cut." for seq in numbers]


TAMPERINGS = [
    (["UPDATE audit SET actor = 'eve' WHERE seq = 4"], altered(4)),
    (["UPDATE audit SET kind = 'other' WHERE seq = 1"], altered(1)),
    (["UPDATE audit SET run_id = 'abc' WHERE seq = 10"], altered(10)),
    (["UPDATE audit SET detail = '{}' WHERE seq IN (3, 4)"], altered(3, 4)),
    (["UPDATE audit SET detail = '[1]' WHERE seq = 4"], altered(4)),
    (["UPDATE audit SET time = '2020-01-01 00:00:00.000000' WHERE seq = 4"], altered(4)),
    (["UPDATE audit SET link = 'x' WHERE seq = 4"], altered(4)),
    (["DELETE FROM audit WHERE seq = 4"], ["Entry 4 was removed."]),
    (["DELETE FROM audit WHERE seq < 4"], ["Entries 1 to 3 were removed."]),
    (["DELETE FROM audit WHERE seq > 7"], ["Entries 8 to 10 were cut off the end."]),
    (
        [
            f"UPDATE audit SET seq = {new} WHERE seq = {old}"
            for old, new in ((4, 0), (5, 4), (0, 5))
        ],
        altered(4, 5, 6),
    ),
    (
        ["DELETE FROM audit WHERE seq > 7", "UPDATE audit_heads SET seq = 7 WHERE true"],
        ["The audit log did not end with entry 7 as it is now."],
    ),
    (
        ["DELETE FROM audit_heads WHERE true"],
        ["The audit log did not end with entry 10 as it is now."],
    ),
]


def check_every_tampering(ctx, operator):
    for number, (statements, problems) in enumerate(TAMPERINGS):
        chain = AuditLog(ctx, operator, f"tenant-{number}")
        assert chain.problems() == []
        chain.sql(*statements)
        assert chain.problems() == problems
        chain.append(5)
        assert chain.problems(), f"Later entries covered up {statements}"


def test_each_tampering_is_found_and_later_entries_do_not_cover_it_up(ctx, operator):
    check_every_tampering(ctx, operator)


class TestOnPostgres:
    @pytest.fixture
    def overrides(self, postgres):
        return {"database_url": postgres.new_database()}

    def test_each_tampering_is_found(self, ctx, operator):
        check_every_tampering(ctx, operator)


def test_a_corrupted_row_is_reported_and_can_still_be_listed(chain, ctx, operator):
    chain.sql("UPDATE audit SET detail = '{', time = 'never' WHERE seq = 2")
    assert chain.problems() == altered(2)
    assert audit_entries.listing(ctx, operator, "acme")["items"][1]["detail"] == {"unreadable": "{"}


def test_an_emptied_log_is_found(chain):
    chain.sql("DELETE FROM audit WHERE true", "DELETE FROM audit_heads WHERE true")
    assert chain.problems() == ["Every entry was removed, even that of the tenant's creation."]


def test_the_anchor_finds_a_database_that_was_rolled_back_and_the_log_records_it(chain, ctx):
    roll_back = chain.snapshot()
    chain.append(2)
    verification.anchor(ctx)
    assert (chain.verify()["anchored"], chain.problems()) == (12, [])
    roll_back()
    assert chain.problems() == ["Entries 11 to 12 were cut off the end."]
    chain.append(3)
    assert chain.problems() == ["Entry 12 is not the one that the anchor in the bucket names."]
    verification.anchor(ctx)
    assert chain.problems() == ["Before entry 14, a log of 12 entries was cut or replaced."]


def test_only_a_head_kept_elsewhere_finds_database_and_bucket_rolled_back_together(chain, ctx):
    roll_back = chain.snapshot()
    chain.append(2)
    verification.anchor(ctx)
    head = chain.verify()["head"]
    chain.append()
    assert chain.problems(head) == []
    roll_back()
    ctx.bucket.delete([found.name for found in ctx.bucket.list(layout.tenant(chain.tenant.id))])
    assert chain.problems() == []
    assert chain.problems(head) == ["Entries 11 to 12 were cut off the end."]
    with pytest.raises(Invalid, match="not an audit log head"):
        chain.verify("12")


def test_a_damaged_anchor_is_reported_and_not_written_over(chain, ctx):
    verification.anchor(ctx)
    [anchor] = ctx.bucket.list(layout.tenant(chain.tenant.id))
    ctx.bucket.put(anchor.name, ctx.bucket.get(anchor.name)[:-1])
    chain.append()
    verification.anchor(ctx)
    assert chain.problems() == ["The audit log's anchor in the bucket is damaged."]


def test_a_long_log_is_checked_to_its_end_and_read_in_pages(chain, ctx, operator):
    chain.append(2500)
    chain.sql("UPDATE audit SET kind = 'gate.asked' WHERE seq = 2400")
    assert chain.problems() == altered(2400)
    page = audit_entries.listing(ctx, operator, "acme", after="7", limit=2)
    assert ([entry["seq"] for entry in page["items"]], page["next"]) == ([8, 9], "9")
    for kind, count in (("gate", 1), ("gate.asked", 1), ("gat", 0), ("g_te", 0)):
        assert len(audit_entries.listing(ctx, operator, "acme", kind=kind)["items"]) == count
