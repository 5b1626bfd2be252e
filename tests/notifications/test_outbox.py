"""Which events are notified, to which channels, and how repeats are coalesced."""

import pytest

from midwatch.model.notifications import escape_chat_markup, last_lines
from midwatch.model.runs.run import Outcome, Reason, Status, Trigger
from midwatch.model.schedules.cron import Schedule
from midwatch.model.task import TaskSpec
from midwatch.records import notifications, runs
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle, scheduled
from midwatch.service.runs.finalize import close
from midwatch.service.tasks import revisions

FAILED = Outcome(Status.FAILED, Reason.EXIT_CODE, "It exited with 3.")
REFUSED = Outcome(Status.REFUSED, Reason.QUOTA, "No runs are left.")
SUCCEEDED = Outcome(Status.SUCCEEDED)


@pytest.fixture
def apply(owner):
    def apply(**keys):
        return revisions.apply(
            *owner, {"report": revisions.TaskDraft(TaskSpec(command="true", **keys))}
        )[0]

    return apply


@pytest.fixture
def end(ctx, tenant, later):
    def end(outcome, trigger=Trigger.SCHEDULE, **columns):
        later(seconds=1)
        with ctx.db.write(tenant.id) as tx:
            run = lifecycle.create(ctx, tx, lifecycle.NewRun(tenant.id, "report", trigger, "test"))
            status = Status.QUEUED if outcome.status is Status.SKIPPED else Status.RUNNING
            return close(ctx, tx, runs.update(tx, run.id, status=status, **columns), outcome)

    return end


@pytest.fixture
def sent(ctx, tenant):
    """Mark the notifications that are due as delivered, and return one field of each."""

    def take(field="title"):
        ready = notifications.outbox.c.send_at <= ctx.now()
        with ctx.db.write(tenant.id) as tx:
            found = notifications.where(tx, ready)
            for notification in found:
                notifications.update(tx, notification.id, send_at=None, sent_at=ctx.now(), tries=1)
        return [getattr(notification, field) for notification in found]

    return take


def test_repeats_become_one_notification_an_hour_later(apply, channel, end, sent, later):
    apply()
    channel("ops")
    end(FAILED)
    assert sent() == ["report failed"]
    for _ in range(4):
        end(FAILED)
    assert sent() == []
    end(Outcome(Status.FAILED, Reason.TIMEOUT, "It took too long."))
    assert sent("body") == ["Reason: timeout. It took too long."], "another reason is not coalesced"
    later(hours=1)
    assert sent("events") == [4]
    later(hours=23)
    end(FAILED)
    assert sent("events") == [1], "each night's failure is sent at once"


def test_a_recovery_is_notified_once_and_no_stale_repeat_follows_it(
    apply, channel, end, sent, later
):
    apply()
    channel("ops")
    end(SUCCEEDED)
    end(FAILED)
    assert sent() == ["report failed"]
    end(FAILED)
    end(Outcome(Status.SKIPPED, Reason.OVERLAP))
    end(SUCCEEDED)
    end(SUCCEEDED)
    assert sent("body") == ["It succeeded again, after 2 runs that did not."]
    end(FAILED)
    assert sent() == ["report failed"]
    later(hours=2)
    assert sent() == []


def test_refusals_are_notified_unless_the_caller_saw_them_and_so_are_denials(
    apply, channel, end, sent
):
    apply()
    channel("ops")
    end(REFUSED, Trigger.API)
    end(Outcome(Status.CANCELLED))
    end(SUCCEEDED, egress_denied=2)
    end(REFUSED)
    assert sent() == ["report had 2 requests denied", "report was refused"]


def test_missed_times_are_one_notification(ctx, tenant, apply, channel, sent, later):
    apply()
    channel("ops")
    nightly = Schedule.read("0 3 * * *", "Asia/Tokyo")
    first = nightly.next_after(ctx.now())
    with ctx.db.write(tenant.id) as tx:
        times = [first, nightly.next_after(first)]
        scheduled.record_missed(ctx, tx, tenant.id, "report", nightly, times)
    assert sent() == ["report missed 2 due times"]


@pytest.mark.parametrize(
    ("notify", "expected"),
    [(None, ["dev", "ops"]), (["ops"], ["ops"]), ([], []), (["gone"], ["dev", "ops"])],
)
def test_notify_picks_the_channels(ctx, tenant, apply, channel, end, sent, notify, expected):
    apply(notify=notify)
    channel("dev")
    channel("ops")
    run = end(FAILED)
    assert sent("channel") == expected
    with ctx.db.write(tenant.id) as tx:
        outbox.enqueue(
            ctx, tx, tenant.id, kind="gate", title="t", body="b", run=run, all_channels=True
        )
    assert sent("channel") == ["dev", "ops"]


def test_a_schedule_without_a_channel_gets_a_warning(apply, channel):
    nightly = {"schedule": "@daily", "timezone": "UTC"}
    assert "no channel" in apply(**nightly)["warnings"][0]
    assert apply(**nightly, notify=[])["warnings"] == apply()["warnings"] == []
    channel("oncall")
    assert apply(**nightly)["warnings"] == []
    assert "did you mean oncall?" in apply(notify=["on-call"])["warnings"][0]


def test_the_last_lines_of_output_are_few_short_and_visible():
    output = b"old\n" * 50 + b"10%\r100%\r\n\n\x1b[2J\xe2\x80\xae\xff\n" + b"x" * 900
    lines = last_lines(output)
    assert lines == [*["old"] * 7, "100%", "\\x1b[2J\\u202e\ufffd", "x" * 200 + "..."]


def test_escaped_chat_text_looks_the_same_and_keeps_addresses_whole():
    text = "@here <!channel> <@U1> [ok](https://x.test) me@x.test https://m.test/runs/a1"
    assert escape_chat_markup(text).replace("\u200b", "") == text
    assert escape_chat_markup(text).replace("\u200b", "|") == (
        "@|here <|!channel> <|@|U1> [ok]|(https://x.test) me@x.test https://m.test/runs/a1"
    )
