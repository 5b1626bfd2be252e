"""Overnight, runs, usage and the audit log say what happened."""

from datetime import timedelta

import pytest

from midwatch import Client
from midwatch.cli.overnight import report
from midwatch.console.messages import with_links
from midwatch.model.runs.run import Reason, Status
from midwatch.service.tenants import accounts
from tests.billing.entries import finished
from tests.console.client import Page, add_run


@pytest.fixture
def ended(ctx, tenant, owner):
    for name in ("backup", "mail"):
        owner.task(name, command="true")

    def add(task, status, reason=None, message=None, **columns):
        outcome = {"status": status, "reason": reason, "message": message}
        return add_run(ctx, tenant, task, finished_at=ctx.now(), **outcome, **columns)

    return add


def test_skipped_times_are_listed_and_drawn_with_a_link_to_the_run_that_blocks_them(
    ctx, tenant, ended, console
):
    blocker = add_run(ctx, tenant, "backup", started_at=ctx.now() - timedelta(hours=3)).id
    for _ in range(3):
        ended("backup", Status.SKIPPED, Reason.OVERLAP, f"Run {blocker} was not over yet.")
    page = console().page("/")
    assert "Three runs need a look." in page.words
    assert f"backup skipped 3 times Run {blocker} was not over yet." in page.words
    assert page.values("a", "class").count("mark missed") == 1
    assert page.links.count(f"/runs/{blocker}") == 2


def test_a_frequent_cause_hides_no_other_and_the_terminal_agrees(
    ctx, tenant, owner, ended, console
):
    for code in (1, 1, 2):
        ended("backup", Status.FAILED, Reason.EXIT_CODE, f"It exited with {code}.", exit_code=code)
    for number in range(55):
        ended("mail", Status.REFUSED, Reason.QUOTA, f"That is run {number} of the month.")
    due = ctx.now() - timedelta(hours=2)
    add_run(ctx, tenant, "mail", status=Status.QUEUED, attempt=0, queued_at=due)
    night, page = owner.client.schedules.overnight(), console().page("/")
    assert [problem["count"] for problem in night["problems"]] == [1, 55, 2, 1]
    for text in (page.words, " ".join(report(night))):
        for words in ("59 runs need a look.", "with 1.", "with 2.", "55 times", "over an hour"):
            assert words in text
    assert "/runs?task=mail&status=refused" in page.links


def test_the_cause_and_the_output_come_first_and_a_removed_task_has_no_dead_link(
    owner, ended, console
):
    warnings = [f"Attempt {n} failed." for n in range(1, 7)]
    run = ended("mail", Status.FAILED, Reason.EXIT_CODE, "It broke.", attempt=7, warnings=warnings)
    owner.client.tasks.remove("mail")
    user = console()
    page = user.page(f"/runs/{run.id}")
    order = ("It broke.", "This task was removed", "6 warnings, from 7 attempts", "Output", "Steps")
    assert sorted(order, key=page.words.index) == list(order)
    assert "Run again" not in page.text
    for address in ("/tasks/mail", "/tasks/mail/review"):
        assert (
            "The task mail was removed, or only tried. These are its runs."
            in user.page(address).text
        )
    assert user.get("/tasks/never").status_code == 404


def test_a_command_that_a_page_replaces_becomes_a_link():
    def linked(message):
        page = Page(with_links(message, lambda *s: "/".join(s), task="t", workspace=None))
        return page.text, page.links

    assert linked("see it with `midwatch review a`, then run `midwatch approve a`.") == (
        "review and approve it.",
        ["tasks/a/review"],
    )
    assert linked("`midwatch deps a --log` shows it.") == ("The task's page shows it.", ["tasks/a"])
    assert linked("Run dhdmrpzecrrk did not run successfully.")[1] == ["runs/dhdmrpzecrrk"]
    assert linked("<b>; start it with `midwatch run`; `midwatch files ls`, `midwatch doctor`") == (
        "<b>; start it from the task's page; the Files page, midwatch doctor",
        ["tasks/t", "files"],
    )


def test_usage_shows_what_the_quota_counts_and_a_removed_tenant_by_its_id(
    ctx, operator, tenant, console, url
):
    finished(ctx, tenant, "early")
    accounts.set_tier(ctx, operator, "acme", "free")
    finished(ctx, tenant, "early")
    billing = console("billing")
    assert "2 of 100" in billing.page("/usage/all").words
    with Client(url, console("operator").key["key"]) as client:
        client.tenants.remove("acme")
    finished(ctx, accounts.create(ctx, operator, "acme", "free"), "later")
    links = {link for link in billing.page("/usage/all").links if link.startswith("/usage?")}
    [old], [new] = ([link for link in links if word in link] for word in ("removed=", "=acme"))
    old, new = billing.page(old), billing.page(new)
    assert ("early" in old.text, "later" in old.text, "early" in new.text) == (True, False, False)
    [by_task] = [link for link in old.links if "by=task" in link]
    assert billing.get(by_task).text.count("early") == 2
    assert console("owner", "acme").get(by_task).status_code == 403


def test_the_audit_log_is_searched_by_what_it_shows(owner, console):
    console("developer", label="Zoë").submit("/files/default/upload", {"file": ("été.txt", b"1")})
    for number in range(3):
        owner.client.files.write(f"other{number}", b"1")
    user = console()
    found = user.page("/audit", q="ZOË été")
    assert "Zoë (developer) Saved version 1 of default: added été.txt." in found.words
    assert "other" not in found.text
    assert "The audit log is intact" in user.landing("/audit/verify").text


def test_signing_in_from_a_second_tab_works_and_keeps_the_first_tabs_forms(console, url):
    key, user = console().key["key"], console(None)
    stale = {"csrf": user.csrf, "key": key}
    assert user.post("/sign-in", data=stale).status_code == 303
    token = user.csrf
    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": url}):
        assert user.post("/sign-in", data=stale, headers=headers).status_code == 303
    for headers in ({}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}):
        assert user.post("/sign-in", data=stale, headers=headers).status_code == 403
    assert user.csrf == token
    assert user.get("/sign-in?next=/runs").headers["Location"] == "/runs"
