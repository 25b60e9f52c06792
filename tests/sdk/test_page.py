"""The chat page, in headless Chromium."""

import base64
import shutil

import pytest
from harness import CHAT, ROOT, Server, body_for, script, scripted, wait_until
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
CODE = 'fn main() {\n    println!("<{}>", 1 & 2);\n}'
MARKDOWN = f"## Plan\n\nIt is **short**.\n\n```rust\n{CODE}\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n1. one\n\n2. two"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, timeout=120_000)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """With storage of its own. It may raise no error, and ask only servers on loopback for anything."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(60_000)
    addresses, errors = [], []
    context.on("request", lambda request: addresses.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert errors == [] and all(address.startswith("http://127.0.0.1:") for address in addresses)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def answered(page, action):
    """Does what sends a request, waits for the end of its answer, and returns the request."""
    with page.expect_request(f"**{CHAT}") as sent:
        action()
    expect(page.locator("footer").last).to_contain_text("cached")
    return sent.value.post_data_json


def ask(page, text):
    return answered(page, lambda: say(page, text))


def contents(request):
    return [message["content"] for message in request["messages"]]


def copied(page, button):
    button.click()
    expect(button).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_a_conversation(page):
    with scripted("--step-micros", 5000, "--no-loop-guard") as server:
        page.goto(server.url)
        ask(page, script("First.", "Thinking <i>hard</i>."))
        expect(page.get_by_text("Thinking <i>hard</i>.")).to_be_hidden()
        page.locator("summary").click()
        expect(page.get_by_text("Thinking <i>hard</i>.")).to_be_visible()
        for figure in ("tokens/s", "First token", "of 32,768 tokens", "75.0%", "of 2 MiB planned"):
            expect(page.locator("#figures")).to_contain_text(figure)
        ask(page, script("Again."))
        assert server.metric("cached_tokens_total") > 100

        click(page, "New conversation")
        say(page, "Noise.")
        expect(page.locator("details div")).not_to_be_empty()
        click(page, "Stop")
        expect(page.locator("footer")).to_have_text("Stopped")
        wait_until(lambda: server.metric("cancelled_requests_total") == 1)


def test_markdown_is_rendered_while_it_streams_and_can_be_copied(page):
    with scripted("--step-micros", 5000, "--no-loop-guard") as server:
        page.goto(server.url)
        say(page, script(MARKDOWN + "\n\n" + "and on " * 600))
        expect(page.locator(".answer ol > li")).to_have_text(["one", "two"])
        heading = page.locator(".answer h2").element_handle()
        click(page, "Stop")
        expect(page.locator("footer")).to_have_text("Stopped")
        assert heading.evaluate("heading => heading.isConnected"), "a finished block was drawn again"
        expect(page.locator(".answer strong")).to_have_text("short")
        expect(page.locator(".answer td")).to_have_text(["1", "2"])
        assert copied(page, page.get_by_label("Copy code")) == CODE
        assert copied(page, page.locator(".assistant > .tools button").first).startswith(MARKDOWN)


def test_what_the_model_writes_runs_nothing_and_fetches_nothing(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(server.url)
    links = f"![cat]({server.url}/bait.png) [web]({server.url}/bait) [code](javascript:document.title='run')"
    ask(page, MARKUP + script(f"{MARKUP} {links}\n\n<iframe src=/bait>"))
    expect(page.locator(".answer")).to_contain_text(f"{MARKUP} cat web code")
    expect(page.locator(".answer")).to_contain_text("<iframe src=/bait>")
    expect(page.locator(".answer a[target=_blank][rel~=noreferrer]")).to_have_text(["cat", "web"])
    assert page.locator("img, b, iframe").count() == 0 and page.title() == "Strata"
    assert not any("bait" in address for address in addresses)


def test_retrying_and_editing_keep_the_earlier_versions(page, server):
    one, two, other = script("One."), script("Two."), script("Other.")
    page.goto(server.url)
    ask(page, one)
    ask(page, two)
    assert contents(answered(page, lambda: click(page, "Retry"))) == [one, "One.", two]
    expect(page.locator(".assistant").last).to_contain_text("2 of 2")

    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited text").fill(other)
    assert contents(answered(page, lambda: click(page, "Save and send"))) == [other]
    expect(page.locator(".answer")).to_have_text(["Other."])
    click(page, "Earlier version")
    expect(page.locator(".answer")).to_have_text(["One.", "Two."])
    assert contents(ask(page, other)) == [one, "One.", two, "Two.", other]


def test_conversations_are_kept_shared_between_tabs_and_read_without_the_server(page):
    with scripted() as server:
        page.goto(server.url)
        other_tab = page.context.new_page()
        other_tab.goto(server.url)
        ask(page, "First " + script("**One.**"))
        click(page, "New conversation")
        ask(page, "Second " + script("**Two.**"))
        other_tab.get_by_role("link", name="Second").click()
        ask(other_tab, script("**Three.**"))
        expect(page.locator(".answer strong")).to_have_text(["Two.", "Three."])
        page.reload()
        expect(page.locator(".answer strong")).to_have_text(["Two.", "Three."])
    page.get_by_role("link", name="First").click()
    expect(page.locator(".answer strong")).to_have_text(["One."])
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Delete")
    for tab in (page, other_tab):
        expect(tab.locator("nav a")).to_contain_text(["Second"])
        expect(tab.locator("nav a")).to_have_count(1)


def test_a_browser_that_refuses_storage_still_chats(page, server):
    page.add_init_script("indexedDB.open = () => { throw new DOMException('denied') }")
    page.goto(server.url)
    ask(page, script("One."))
    assert len(contents(ask(page, script("Two.")))) == 3
    expect(page.get_by_role("alert")).to_have_text("This browser cannot keep conversations: denied")


def test_settings_are_kept_and_sent(page, server):
    page.goto(server.url)
    assert set(ask(page, script("Plain."))) == {"messages", "stream", "stream_options"}
    click(page, "Settings")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("3")
    page.get_by_label("Reasoning").select_option("Off")
    page.get_by_label("Theme").select_option("Dark")
    click(page, "Done")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 27)")
    expect(page.locator(".answer")).to_have_text("Plain.")
    request = ask(page, script("A long answer."))
    assert request["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (request["temperature"], request["max_tokens"], request["reasoning_effort"]) == (0, 3, "none")
    expect(page.locator("footer").last).to_contain_text("cut off")


def test_a_stop_by_the_loop_guard_is_called_that(page, server):
    page.goto(server.url)
    ask(page, script("!" * 400))
    expect(page.locator("footer")).to_contain_text("stopped for repeating itself")


def test_the_sidebar_shows_running_requests_and_the_pool(page):
    with scripted("--sequences", 2, "--step-micros", 20_000, "--no-loop-guard") as server:
        clients = [server.send(CHAT, body_for(CHAT, text)) for text in ("One.", "Two.")]
        page.goto(server.url)
        for figure in ("2 running, 0 waiting", "KV pool"):
            expect(page.locator("#figures")).to_contain_text(figure)
        for client in clients:
            client.close()
        expect(page.locator("#figures")).to_contain_text("Idle")


def test_nothing_is_wider_than_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    ask(page, script(f"{'x' * 99}\n\n```\n{'y' * 99}\n```\n\n{'|column' * 12}|\n{'|-' * 12}|"))
    for selector in ("html", "#turns"):
        assert page.locator(selector).evaluate("box => box.scrollWidth <= 360")
    click(page, "Menu")
    click(page, "New conversation")
    expect(page.locator("aside")).to_be_hidden()
    expect(page.locator("#turns")).to_be_empty()


def test_a_message_sent_while_the_server_is_down_can_be_sent_again(page):
    with scripted() as server:
        page.goto(server.url)
        ask(page, script("Up."))
    say(page, script("Back."))
    expect(page.locator("footer").last).to_contain_text(f"127.0.0.1:{server.port} does not answer")
    with scripted("--port", server.port):
        request = answered(page, lambda: click(page, "Send again"))
        assert contents(request) == [script("Up."), "Up.", script("Back.")]
        expect(page.locator(".answer")).to_have_text(["Up.", "Back."])
        expect(page.get_by_label("Earlier version")).to_have_count(0)


def test_an_answer_that_breaks_off_is_kept(page):
    with scripted("--step-micros", 5000, "--no-loop-guard") as server:
        page.goto(server.url)
        say(page, script("**Begun** " + "and on " * 600))
        expect(page.locator(".answer strong")).to_have_text("Begun")
    expect(page.locator("footer")).to_have_text("The connection to the server was lost.")
    expect(page.locator(".answer")).to_contain_text("Begun")
    with scripted("--port", server.port):
        expect(page.locator(".answer strong")).to_have_text("Begun")


def test_the_page_asks_for_the_key_and_says_when_it_is_wrong(page):
    with scripted("--api-key", "sésame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
        page.get_by_label("API key").fill("barley")
        page.get_by_label("API key").press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
        say(page, script("Open."))
        expect(page.locator("footer")).to_have_text("That API key is wrong.")
        page.get_by_label("API key").fill(" sésame ")
        answered(page, lambda: click(page, "Send again"))
        expect(page.locator(".answer")).to_have_text("Open.")
        page.reload()
        expect(page.locator("#model")).to_have_text("scripted")
        expect(page.get_by_label("API key")).to_be_hidden()
        server.json("/markdown", {"text": "a"}, status=401)


def test_markdown_has_a_limit(server):
    assert server.json("/markdown", {"text": "*a*"}) == {"html": "<p><em>a</em></p>\n"}
    server.json("/markdown", {"text": "a" * (2 * 2**20 + 1)}, status=413)


def hand_over(page, event, data):
    """Pastes or drops a PNG file onto the message."""
    page.get_by_label("Message").evaluate(
        """(box, [type, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
            const options = { bubbles: true, clipboardData: data, dataTransfer: data };
            box.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
        }""",
        [event, list(data)],
    )


def test_images_are_pasted_dropped_removed_and_kept(page, server, seeing_plan):
    files = [(ROOT / "tests/fixtures/vision/kinds" / name).read_bytes() for name in ("colour.png", "grey-alpha.png")]
    page.goto(server.url)
    hand_over(page, "paste", files[0])
    expect(page.get_by_role("alert").filter(has_text="no image encoder")).to_be_visible()
    with Server("strata-run", seeing_plan, "--serve", "--max-tokens", 2, "--temperature", 0) as seeing:
        page.goto(seeing.url)
        expect(page.get_by_role("button", name="Image", exact=True)).to_be_visible()
        for count, (event, data) in enumerate([("paste", files[0]), ("drop", files[1]), ("drop", files[0])], 1):
            hand_over(page, event, data)
            expect(page.locator("#attached img")).to_have_count(count)
        click(page, "Remove image")
        *images, words = contents(ask(page, "What is this?"))[0]
        assert [base64.b64decode(image["image_url"]["url"].split(",")[1]) for image in images] == files
        assert words == {"type": "text", "text": "What is this?"}
        page.reload()
        expect(page.locator(".asked img")).to_have_count(2)
