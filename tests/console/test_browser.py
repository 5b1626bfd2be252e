"""The main paths, in Chromium against the real stack."""

import csv
import json
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support import eventually
from tests.support.browser import TIMEOUT_MS

PHONE = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


@pytest.fixture
def open_page(browser, midwatch):
    """A test fails if a page has a script error, breaks its policy or asks another host."""
    contexts, errors = [], []

    def open_page(signed_in=True, base=midwatch.env["MIDWATCH_URL"], **options):
        contexts.append(browser.new_context(base_url=base, **{"timezone_id": "UTC"} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda log: "Policy" in log.text and errors.append(log.text))
        page.on("request", lambda r: r.url.startswith(base) or errors.append(r.url))
        if signed_in:
            page.goto(midwatch.client.console.link())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign_in(page, cli):
    page.get_by_label("API key").fill(cli.env["MIDWATCH_API_KEY"])
    page.keyboard.press("Enter")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_from_an_empty_installation_to_a_reviewed_task_its_run_and_its_bill(midwatch, open_page):
    page = open_page(timezone_id="Asia/Tokyo")
    expect(page.locator("footer")).to_have_text("Times are in Asia/Tokyo.")
    expect(page.get_by_text("midwatch init")).to_be_visible()

    (skill := midwatch.folder / "skill").mkdir()
    (skill / "job.sh").write_text(
        'echo "<script>alert(1)</script> $WHO"\necho two >> notes.txt\n'
        "curl -s https://unlisted.test/feed > /dev/null\n"
    )
    task = {"skill": skill, "command": "sh /skill/job.sh", "params": {"WHO": "nobody"}}
    midwatch.client.files.write("notes.txt", b"one\n")
    yearly = {"schedule": "0 3 1 1 *", "timezone": "UTC"}
    midwatch.client.tasks.apply({"digest": {**task, **yearly}})
    page.reload()
    page.get_by_role("link", name="Review").click()
    review = page.locator("dialog:modal")
    expect(review).to_contain_text("Names unlisted.test")
    expect(review).to_contain_text("Cannot reach any host.")
    expect(review.locator(".code .s").first).to_contain_text('"')
    page.keyboard.press("Escape")
    page.wait_for_url("**/tasks/digest")
    page.get_by_role("link", name="Review").press("Enter")
    page.wait_for_url("**/review?seen=*")
    midwatch.client.tasks.apply({"digest": {**task, **yearly, "retries": 1}})
    page.goto("/")
    page.go_back()
    expect(review).to_contain_text("This task changed while you were reading.")
    expect(review.locator(".diff ins")).to_have_text("retries: 1")
    page.reload()
    expect(review).to_be_visible()
    for key in ("Shift+Tab", "Tab", "Tab", "Tab", "Enter"):  # Past the flag's link, to Approve.
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("Approved")

    expect(page.locator(".times li").first).to_contain_text("12:00")
    press(page, "Pause schedule")
    expect(page.get_by_role("button", name="Resume schedule")).to_be_visible()
    press(page, "Run now")
    page.get_by_label("WHO").fill("ada")
    press(page, "Start")
    expect(page.locator(".lead")).to_contain_text("succeeded")
    expect(page.locator("#output")).to_have_text("<script>alert(1)</script> ada")
    expect(page.locator(".steps .id")).to_have_text(
        ["admit", "provision", "sync_in", "issue_token", "execute", "sync_out", "destroy", "settle"]
    )
    expect(page.locator(".diff ins")).to_have_text("two")
    expect(page.locator("#effects")).to_contain_text("add unlisted.test to allow")
    expect(page.locator(".audit-log")).to_contain_text("had approved it")
    temporal = page.get_by_role("link", name="Open in Temporal")
    expect(temporal).to_have_attribute("href", re.compile("/namespaces/default/workflows/.*digest"))

    first = page.url
    press(page, "Run again")
    expect(page).not_to_have_url(first)
    expect(page.locator(".lead")).to_contain_text("succeeded")
    expect(page.locator("#output")).to_contain_text("ada")
    page.goto("/")
    expect(page.get_by_text("1 request blocked")).to_be_visible()
    page.locator(".timeline-row .mark").last.click()
    expect(page).to_have_url(re.compile("/runs/"))
    page.goto("/tasks/digest")
    expect(page.locator(".columns .good rect")).to_have_count(2)

    page.goto("/usage")
    expect(page.locator(".gauges .figure").first).to_contain_text("2")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    [row] = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["tenant"], row["runs"]) == (midwatch.tenant, "2")
    page.goto("/audit")
    press(page, "Verify")
    expect(page.get_by_role("status")).to_contain_text("The audit log is intact")
    page.get_by_role("link", name="Tasks").first.click()
    page.go_back()
    page.get_by_label("Search").fill("approved digest")
    press(page, "Search")
    expect(page.locator(".audit-log li").last).to_contain_text("an owner Approved revision")


def test_a_phone_follows_a_link_to_a_gate_and_controls_the_live_run(midwatch, open_page):
    task = midwatch.task(
        "long" * 15 + "x",
        command="echo before; for n in 1 2; do curl --version $n > /dev/null || exit; done; "
        "echo after; sleep 600",
        gates={"commands": {"curl --version*": "ask"}},
    )
    run = midwatch.client.runs.start(task)["id"]
    page = open_page(signed_in=False, **PHONE)
    page.goto(f"/runs/{run}")
    other_tab = page.context.new_page()
    other_tab.goto(f"/runs/{run}")
    for tab in (page, other_tab):
        sign_in(tab, midwatch)
        expect(tab.locator(".gate")).to_contain_text("curl --version 1")
    expect(page.get_by_role("button", name="Allow")).to_be_in_viewport()
    for path in (
        "/",
        "/gates",
        "/tasks",
        f"/tasks/{task}/review",
        f"/tasks/{task}",
        "/files",
        "/audit",
        "/runs",
        "/usage",
        f"/runs/{run}",
    ):
        page.goto(path)
        assert fits(page), path
    press(page, "Allow")
    for tab in (page, other_tab):  # The next gate takes the first one's place, but not its button.
        expect(tab.locator(".gate")).to_contain_text("curl --version 2")
        expect(tab.get_by_role("button", name="Allow", exact=True)).to_have_count(0)
    other_tab.close()
    press(page, "Allow…")
    press(page, "Allow this too")
    expect(page.locator("#output")).to_have_text("before after")

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("Midwatch does not answer")
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()

    press(page, "Pause")
    expect(page.locator(".lead")).to_contain_text("paused")
    press(page, "Resume")
    expect(page.locator(".lead")).to_contain_text("running")
    press(page, "Restrict")
    page.get_by_label("Hosts to deny").fill("api.example.test")
    press(page, "Withdraw these")
    expect(page.locator("#facts")).to_contain_text("api.example.test")
    press(page, "Cancel")
    press(page, "Cancel the run")
    expect(page.locator(".lead")).to_contain_text("cancelled")

    denied = midwatch.client.runs.start(task)["id"]
    eventually(midwatch.client.gates.list)
    page.goto("/gates")
    press(page, "Deny")
    expect(page).to_have_url(re.compile(denied))
    expect(page.locator(".lead")).to_contain_text("denied at a gate")


def test_a_file_is_uploaded_compared_restored_and_downloaded(midwatch, open_page):
    page, script = open_page(), b"<script>alert(1)</script>\n"
    page.get_by_role("link", name="Files").click()
    for content in (script, b"spoilt\n"):
        press(page, "Upload")
        file = {"name": 'a "b" %22.html', "mimeType": "text/html", "buffer": content}
        page.get_by_label("Files").set_input_files(file)
        with page.expect_navigation():
            press(page, "Upload here")
    page.get_by_role("link", name='a "b" %22.html').click()
    page.get_by_role("link", name="What version 2 changed").click()
    expect(page.locator(".diff del")).to_have_text(script.decode())
    page.get_by_role("link", name="version 1").click()
    press(page, "Restore")
    press(page, "Restore version 1")
    expect(page.get_by_role("link", name="Version 3", exact=True)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename.endswith(".html")
    assert download.value.path().read_bytes() == script


def test_behind_a_tls_proxy_a_phone_reviews_a_commit_reads_the_result_and_undoes_it(
    new_stack, upstreams, open_page, tmp_path
):
    proxy, hook = upstreams.host(), upstreams.host().serve()
    public = f"https://console.localhost:{proxy.sockets[443].getsockname()[1]}"
    stack = new_stack(public_url=public)
    proxy.forward(urlsplit(stack.status["api_url"]).port)
    page = open_page(signed_in=False, base=public, ignore_https_errors=True, **PHONE)

    def link_in(title):
        def messages():
            return [m for r in hook.requests if title in (m := json.loads(r.body))["title"]]

        return re.search(r"https://\S+/runs/\w+", eventually(messages, timeout=120)[0]["message"])[
            0
        ]

    with closing(stack.new_tenant(tmp_path)) as cli:
        cli("channel", "add", "phone", input=f"jsons://{hook.name}\n")
        cli.client.files.write("report.md", b"Nothing yet.\n")
        task = cli.task(
            command=f'echo {PIXEL} | base64 -d > dot.gif; echo "$TEXT" > report.md',
            params={"TEXT": "# Sales\n![dot](dot.gif) ![far](https://far.test/a.png) <b>up</b>"},
            gates={"commit": "ask"},
            deliver={"files": ["report.md"]},
        )
        cli.client.runs.start(task)
        page.goto(link_in("waits for your decision"))
        sign_in(page, cli)
        expect(page.locator(".gate del")).to_have_text("Nothing yet.")
        expect(page.get_by_role("button", name="Allow")).to_be_in_viewport()
        assert fits(page)
        press(page, "Allow")
        expect(page.locator("#deliveries")).to_contain_text("phone sent")

        page.goto(link_in("finished"))
        expect(page.get_by_role("heading", name="Sales")).to_be_in_viewport()
        expect(page.locator(".markdown")).to_contain_text("[far] <b>up</b>")
        expect(page.get_by_alt_text("dot")).to_have_js_property("naturalWidth", 1)
        assert all(c["secure"] for c in page.context.cookies() if c["httpOnly"])
        press(page, "Undo")
        press(page, "Undo its changes")
        expect(page.get_by_text("Undone by an owner")).to_be_visible()
        assert cli.client.files.read("report.md") == b"Nothing yet.\n"

        run = cli.client.runs.start(task)["id"]
        page.goto(f"/runs/{run}")
        press(page, "Deny")
        expect(page.locator(".lead")).to_contain_text("denied at a gate")
        page.get_by_role("link", name="its Files page").click()
        expect(page.get_by_role("link", name="dot.gif")).to_be_visible()


def test_a_phone_retries_a_pipeline_and_backfills_it(midwatch, open_page):
    midwatch.task(
        "fetch",
        command="test -e ready && test $MIDWATCH_DATE != 2026-01-02 || sleep $WAIT",
        params={"WAIT": "never"},
    )
    midwatch.task("other", command="true")
    midwatch.task("merge", command="true", after=["fetch", "other"])
    page = open_page(**PHONE)
    page.goto("/tasks/merge")
    press(page, "Run the pipeline")
    expect(page.locator(".node .state")).to_have_text(["failed", "succeeded", "skipped"])
    assert fits(page)
    midwatch.client.files.write("ready", b"")
    press(page, "Retry")
    expect(page.locator(".node .state")).to_have_text(["succeeded"] * 3)

    page.goto("/tasks/merge")
    page.get_by_role("link", name="Backfill").click()
    for label, value in (("First day", "2026-01-01"), ("Last day", "2026-01-03"), ("WAIT", "600")):
        page.get_by_label(label).fill(value)
    press(page, "Count the runs")
    expect(page.locator(".figure")).to_have_text("3 of 3 due times would run")
    assert fits(page)
    press(page, "Start the backfill")
    expect(page.locator(".backfill")).to_contain_text("1 of 3 due times succeeded, 1 under way")
    press(page, "Cancel backfill")
    press(page, "Cancel it")
    expect(page.get_by_role("link", name="Run what is missing")).to_be_visible()
