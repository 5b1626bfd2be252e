"""Temporal's own UI, in Chromium."""

import json

from playwright.sync_api import expect

from tests.support import eventually
from tests.support.browser import browser  # noqa: F401


def test_a_task_starts_from_the_ui_and_its_page_tells_how_it_went(browser, midwatch, stack):  # noqa: F811
    task = midwatch.task(command="echo greetings to $REGION", params={"REGION": "eu"})
    typed = {"tenant": midwatch.tenant, "task": task, "params": {"REGION": "Lapland"}}
    workflows = stack.status["temporal_ui_url"] + "/namespaces/default/workflows"
    page = browser.new_page(viewport={"width": 1400, "height": 1100})
    page.goto(f"{workflows}/start-workflow")
    page.locator("#workflowId").fill(task)
    page.locator("#taskQueue").fill("midwatch")
    page.locator("#workflowType").fill("RunTask")
    page.locator(".cm-content").first.fill(json.dumps(typed))
    page.locator("#workflowId").click()  # Leaving the editor reformats it, and moves the button.
    expect(page.locator(".cm-line")).to_have_count(7)
    page.get_by_test_id("start-workflow-button").click()

    [record] = eventually(midwatch.client.runs.list)
    record = midwatch.client.runs.wait(record["id"])
    assert (record["status"], record["trigger"]) == ("succeeded", "temporal")
    assert midwatch.client.runs.logs(record["id"]) == b"greetings to Lapland\n"

    page.goto(f"{workflows}/{task}")
    expect(page.get_by_text("Take a fresh gVisor sandbox").first).to_be_attached()
    page.get_by_role("tab", name="User Metadata").click()
    expect(page.frame_locator("iframe").last.get_by_text("greetings to Lapland")).to_be_visible()
