"""The chat page, in headless Chromium."""

import shutil

import pytest
from harness import script, scripted, wait_until
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, timeout=120_000)
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_conversation(page):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with scripted("--window-micros", 5000) as server:
        page.goto(server.url)
        say(page, script(MARKUP, "Thinking <i>hard</i>."))
        expect(page.locator("footer")).to_contain_text("cached")
        expect(page.locator(".answer")).to_have_text(MARKUP)
        assert page.locator("#turns img, #turns b, #turns i").count() == 0 and page.title() == "Strata"
        expect(page.get_by_text("Thinking <i>hard</i>.")).to_be_hidden()
        page.locator("summary").click()
        expect(page.get_by_text("Thinking <i>hard</i>.")).to_be_visible()
        for figure in ("tokens/s", "of 32,768 tokens", "75.0%", "of 2 MiB planned"):
            expect(page.locator("#figures")).to_contain_text(figure)

        say(page, script("Again."))
        expect(page.locator("footer").last).to_contain_text("cached")
        assert server.metric("cached_tokens_total") > 200

        page.get_by_role("button", name="New conversation").click()
        say(page, "Noise.")
        expect(page.locator("details div")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: server.metric("cancelled_requests_total") == 1)
        assert errors == [] and all(url.startswith(server.url) for url in requests)


def test_the_page_asks_for_the_key(page):
    with scripted("--api-key", "sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        say(page, script("Open."))
        expect(page.locator(".answer")).to_have_text("Open.")
        expect(page.locator("#model")).to_have_text("scripted")
