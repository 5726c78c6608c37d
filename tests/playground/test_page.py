"""The page in Chromium, in front of the real server."""

import json
import os
import shutil
import subprocess
import sys
from math import exp

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.client.servers import SUMMARY, event, saying, watched
from tests.support.models import END_OF_TEXT
from tests.support.serving import PATIENCE_SECONDS, wait_until

KEY = "open sésame"
AWKWARD = "it's \"$(echo no)\" `echo no` $HOME \\n \\ !! '''\n\t\u2028🙂 </pre>"
FINISHED = "Reached the token limit"
SAMPLING = {"max_new_tokens": 12, "temperature": 0.8, "top_p": 0.95, "seed": 2**64 - 1}

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def tab(browser):
    """Fails its test on an uncaught exception, or on anything that the policy has to block."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def server():
    with watched() as server:
        yield server


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    expect(tab.locator("#model")).to_have_text("tiny")
    describe_request(tab)
    return tab


def describe_request(page, prompt="Hi"):
    page.get_by_label("Prompt").fill(prompt)
    for name, value in SAMPLING.items():
        page.locator(f"#{name}").fill(str(value))


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def written(page, status=FINISHED):
    """The output, prompt included, once the page says that it has ended."""
    expect(page.get_by_role("status")).to_have_text(status)
    return page.locator("#output").text_content()


def add_options(page, **options):
    """Slip options that the page has no control for into its requests."""
    page.route(
        "**/generate",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | options)),
    )


def start_held(page, server):
    add_options(page, logit_bias={END_OF_TEXT: -100, 65: 100})
    server.gate.allow(4)
    press(page, "Generate")
    expect(page.locator(".token").first).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Generating…")


def test_every_control_reaches_the_model(page, server):
    more = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.5}
    for name, value in more.items():
        page.locator(f"#{name}").fill(str(value))
    page.get_by_label("Temperature slider").fill("1.5")
    page.get_by_label("End at").fill(r"z\n")
    options = SAMPLING | more | {"temperature": 1.5, "stop": "z\n"}
    with page.expect_request("**/generate") as sent:
        press(page, "Generate")
    assert sent.value.post_data_json == options | {"prompt": "Hi", "logprobs": 5, "stream": True}
    assert written(page) == "Hi" + server.model.generate("Hi", **options).text
    expect(page.locator("#count")).to_have_text("12")
    expect(page.locator("#first-token")).to_contain_text(" ms")
    expect(page.locator("#last-seed")).to_have_text(str(2**64 - 1))


@pytest.mark.parametrize(
    "stop", [lambda page: press(page, "Stop"), lambda page: page.keyboard.press("Escape")]
)
def test_stop_keeps_the_text_and_leaves_the_server_idle(page, server, stop):
    start_held(page, server)
    stop(page)
    assert written(page, "Stopped").startswith("Hib")
    server.expect_cancellation()
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.get_by_role("button", name="Generate")).to_be_focused()


def test_generating_again_replaces_the_running_answer(page, server):
    start_held(page, server)
    with page.expect_response("**/generate"):
        press(page, "Generate")
    wait_until(server.requests[0].cancelled)
    server.gate.open()
    assert written(page) == "Hi" + "b" * 12


def test_replay_repeats_the_last_seed(page):
    page.get_by_label("Seed").fill("")
    add_options(page, ignore_eos=True)
    answers = []
    for button in ("Generate", "Generate", "Replay"):
        press(page, button)
        answers.append(written(page))
    assert answers[0] != answers[1] == answers[2]


def test_a_refusal_is_shown_in_words_and_its_field_is_marked(page):
    field = page.get_by_label("New tokens", exact=True)
    field.fill("600")
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("exceed the context of 512")
    expect(field).to_have_attribute("aria-invalid", "true")
    field.fill("3")
    press(page, "Generate")
    written(page)
    expect(page.get_by_role("alert")).to_be_empty()


def test_a_failure_in_mid_stream_is_shown_beside_the_text(page, server):
    start_held(page, server)
    server.fail_engine()
    assert written(page, "Failed").startswith("Hib")
    expect(page.get_by_role("alert")).to_contain_text("the engine has been shut down")


def test_comments_are_skipped_and_a_cut_stream_is_no_success(page):
    token = event("token", {"id": 1, "text": "a\u2028", "logprob": -1, "top_logprobs": []})
    bodies = [f": hello\n\n{token}:\n{token}: data: x\n\n{event('done', SUMMARY)}", token]
    page.route("**/generate", lambda route: route.fulfill(body=bodies.pop(0)))
    press(page, "Generate")
    assert written(page) == "Hia\u2028a\u2028"
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("connection was lost")
    page.route("**/generate", lambda route: route.abort())
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_markup_stays_text(page):
    markup = "<script>document.title = 1</script><img src=x> &amp; 🙂"
    page.get_by_label("Prompt").fill(markup)
    add_options(page, **saying(markup))
    press(page, "Generate")
    assert written(page, "Reached the end string") == markup * 2
    assert page.locator("main script, main img").count() == 0


def test_tokens_are_shaded_and_explained_by_keyboard_and_pointer(page, server):
    options = {"regex": "[a-z]{20}", "logprobs": 5}
    tokens = server.model.generate("Hi", **SAMPLING, **options).tokens
    add_options(page, **options)
    page.get_by_label("Prompt").press("Control+Enter")
    written(page)
    spans, chosen = page.locator(".token"), page.get_by_role("tooltip").locator(".chosen")
    shades = spans.evaluate_all("all => all.map(s => +s.style.getPropertyValue('--surprise'))")
    by_likelihood = sorted(range(12), key=lambda index: -tokens[index].logprob)
    assert [shades[index] for index in by_likelihood] == sorted(shades)
    assert len(set(shades)) > 1

    page.get_by_label("Shade tokens").focus()
    for key in ("Tab", "End", "Home", "ArrowRight"):
        page.keyboard.press(key)
    expect(spans.nth(1)).to_be_focused()
    expect(chosen.locator("code")).to_have_text(tokens[1].text)
    best = page.locator(".choice span").first
    expect(best).to_have_text(f"{exp(tokens[1].top_logprobs[0].logprob):.1%}")
    page.keyboard.press("Tab")
    expect(page.get_by_label("New tokens", exact=True)).to_be_focused()
    expect(chosen).to_be_hidden()
    spans.nth(5).hover()
    expect(chosen.locator("code")).to_have_text(tokens[5].text)


def test_nothing_overflows_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_label("Prompt").fill("W" * 200)
    press(page, "Generate")
    written(page)
    page.locator(".token").last.focus()
    expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.fixture
def locked(tab):
    with watched(api_keys=(KEY,)) as server:
        tab.goto(server.url)
        expect(tab.get_by_label("API key")).to_be_focused()
        yield server


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_the_page_asks_for_the_key(tab, locked):
    unlock(tab, "guess")
    expect(tab.get_by_role("alert")).to_contain_text("does not accept this API key")
    unlock(tab, KEY)
    expect(tab.get_by_label("API key")).to_be_hidden()
    describe_request(tab)
    press(tab, "Generate")
    assert written(tab) == "Hi" + locked.model.generate("Hi", **SAMPLING).text


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_a_copied_snippet_runs_and_has_no_key_in_it(tab, locked, language):
    if language == "curl" and not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    unlock(tab, KEY)
    expect(tab.get_by_label("API key")).to_be_hidden()
    describe_request(tab, AWKWARD)
    tab.get_by_label(language, exact=True).check()
    press(tab, "Copy")
    expect(tab.locator("#copy")).to_have_text("Copied")
    snippet = tab.evaluate("navigator.clipboard.readText()")
    assert KEY not in snippet
    program = "sh" if language == "curl" else sys.executable
    environment = os.environ | {"INKSTREAM_API_KEY": KEY}
    printed = subprocess.check_output([program, "-c", snippet], env=environment).decode()
    assert locked.prompts == [locked.model.tokenizer.encode(AWKWARD)]
    text = locked.model.generate(AWKWARD, **SAMPLING).text
    assert (json.dumps(text) if language == "curl" else text) in printed
