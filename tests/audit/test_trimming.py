from datetime import timedelta

import pytest

from midwatch.service.audit import trimming, verification
from tests.audit.test_chain import AuditLog, altered
from tests.support.clock import Clock
from tests.support.postgres import on_both_databases


class AgedLog(AuditLog):
    """Ten old entries, and then ten recent ones."""

    def __init__(self, ctx, operator, name="acme"):
        ctx.now = Clock()
        super().__init__(ctx, operator, name)
        self.old_head = self.verify()["head"]
        ctx.now.time += timedelta(days=2)
        self.append(10)

    def trim(self, keep=timedelta(days=1)):
        trimming.trim(self.ctx, self.tenant.id, self.ctx.now() - keep)
        return self.verify()


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(trimming, "_ENTRIES_PER_TRANSACTION", 4)


TAMPERINGS = [
    (["DELETE FROM audit WHERE seq < 14"], "Entries 11 to 13 were removed."),
    (["UPDATE audit SET actor = 'eve' WHERE seq = 11"], *altered(11)),
    (["DELETE FROM audit_trims WHERE true"], "Entries 1 to 10 were removed."),
    (["DELETE FROM audit WHERE true"], "Entries 11 to 20 were cut off the end."),
    (
        [
            "UPDATE audit_trims SET seq = 13, link = (SELECT link FROM audit WHERE seq = 13) "
            "WHERE true",
            "DELETE FROM audit WHERE seq < 14",
        ],
        "Entries 1 to 13 were removed.",
    ),
]


@on_both_databases
def test_a_trimmed_log_verifies_and_tampering_with_it_is_found(ctx, operator):
    for number, (statements, problem) in enumerate(TAMPERINGS):
        log = AgedLog(ctx, operator, f"tenant-{number}")
        result = log.trim()
        assert (result["problems"], result["trimmed"], result["entries"]) == ([], 10, 10)
        log.sql(*statements)
        assert log.problems() == [problem]


def test_a_head_from_before_the_trim_is_checked_or_said_not_to_be(ctx, operator):
    log = AgedLog(ctx, operator)
    log.trim()
    assert (log.problems(log.old_head), log.verify(log.old_head)["warnings"]) == ([], [])
    assert log.problems(f"10:{'0' * 64}") == [
        "Entry 10 is not the one that the head that you gave names."
    ]
    assert log.trim(timedelta(days=-1))["entries"] == 1
    result = log.verify(log.old_head)
    assert result["ok"]
    assert "not checked: it names entry 10" in result["warnings"][0]
    log.append()
    verification.anchor(ctx)
    assert log.problems() == []


def test_a_trim_hides_no_tampering(ctx, operator):
    log = AgedLog(ctx, operator)
    log.sql("UPDATE audit SET actor = 'eve' WHERE seq = 3")
    assert log.trim()["trimmed"] == 10
    assert log.problems() == [f"Among the entries that retention has removed: {altered(3)[0]}"]
    log.sql("UPDATE audit_trims SET fault = NULL WHERE true")
    assert log.problems() == ["Entries 1 to 10 were removed."]


def test_a_backdated_entry_is_not_trimmed(ctx, operator):
    log = AgedLog(ctx, operator)
    log.sql("UPDATE audit SET time = '2020-01-01 00:00:00.000000' WHERE seq IN (11, 12)")
    assert log.trim()["trimmed"] == 10
    assert log.problems() == altered(11, 12)


def test_a_rollback_is_recorded_before_a_trim_removes_the_anchored_entry(ctx, operator):
    log = AgedLog(ctx, operator)
    roll_back = log.snapshot()
    log.append()
    verification.anchor(ctx)
    roll_back()
    ctx.now.time += timedelta(seconds=1)
    log.append(5)
    log.trim(timedelta(days=-1))
    assert log.problems() == ["Before entry 26, a log of 21 entries was cut or replaced."]
