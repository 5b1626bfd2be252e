"""The console's view of a transcript, in Chromium."""

from playwright.sync_api import expect

from tests.gateway.test_transcripts import ask
from tests.support.browser import browser
from tests.support.providers import Say, Use, provider
from tests.support.served import owner, url

__all__ = ["browser", "owner", "url"]

HOSTILE = '</p></pre><img src=x onerror="alert(1)"><script>alert(2)</script>'


def test_the_conversation_appears_live_as_text_with_its_tool_calls_folded(job, api, owner, browser):
    guest, errors = job(allow=[api.name], transcript=True), []
    script = Use(HOSTILE, {HOSTILE: "x" * 500}, "Let me look."), Say(HOSTILE + "y" * 500)
    with provider(api, *script), browser.new_context(viewport={"width": 390, "height": 800}) as own:
        page = own.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.goto(owner.client.console.link())
        page.goto(f"{page.url.rstrip('/')}/runs/{guest.run_id}")
        conversation = page.locator(".conversation")
        expect(conversation).to_be_hidden()

        ask(guest, api, "What is here?")
        expect(conversation).to_contain_text("1,000 in, 200 out")
        expect(conversation.locator("pre")).to_be_hidden()
        conversation.locator("summary").click()
        ask(guest, api, "And now?")
        expect(conversation.locator("li")).to_have_count(5)
        expect(conversation.locator("pre")).to_be_visible()

        def is_shown_as_text():
            expect(conversation.locator("li").last).to_contain_text(HOSTILE)
            assert conversation.locator("img, script").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        is_shown_as_text()
        page.get_by_role("link", name="Full page").click()
        page.wait_for_url("**/transcript")
        is_shown_as_text()
    assert errors == []
