"""The page as a completion, in Chromium, in front of the real server."""

import json
import re
from math import exp

import pytest
from playwright.sync_api import expect

from tests.client.servers import SUMMARY, event, saying, watched
from tests.playground.driving import (
    AWKWARD,
    KEY,
    add_options,
    dictate,
    press,
    run_snippet,
    spills,
    unlock,
)
from tests.support.models import END_OF_TEXT
from tests.support.serving import wait_until

FINISHED = "Reached the token limit"
SAMPLING = {"max_new_tokens": 12, "temperature": 0.8, "top_p": 0.95, "seed": 2**64 - 1}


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


def written(page, status=FINISHED):
    """The output, prompt included, once the page says that it has ended."""
    expect(page.get_by_role("status")).to_have_text(status)
    return page.locator("#output").text_content()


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
    assert sent.value.post_data_json == options | {
        "prompt": "Hi",
        "overflow": "stop",
        "logprobs": 5,
        "stream": True,
    }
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


def test_a_failure_in_mid_stream_is_shown_beside_the_text(page, server):
    start_held(page, server)
    server.fail_engine()
    assert written(page, "Failed").startswith("Hib")
    expect(page.get_by_role("alert")).to_contain_text("The engine has been shut down")


def test_comments_are_skipped_and_a_cut_stream_is_no_success(page):
    token = event("token", {"text": "a\u2028", "bytes": list("a\u2028".encode()), "logprob": -1})
    bodies = [f": hello\n\n{token}:\n{token}: data: x\n\n{event('done', SUMMARY)}", token]
    page.route("**/generate", lambda route: route.fulfill(body=bodies.pop(0)))
    press(page, "Generate")
    assert written(page, "The context is full") == "Hia\u2028a\u2028"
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
    assert spills(page) == []


def test_a_refusal_is_in_the_words_of_the_page_and_loses_nothing(page):
    press(page, "Generate")
    before = written(page)
    page.get_by_label("Seed").fill("")
    field = page.get_by_label("Top-p", exact=True)
    field.fill("5")
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_have_text("Top-p should be less than or equal to 1")
    expect(field).to_have_attribute("aria-invalid", "true")
    assert written(page) == before
    expect(page.locator("#last-seed")).to_have_text(str(SAMPLING["seed"]))
    field.fill("1")
    page.get_by_label("Prompt").fill("a" * 600)
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_have_text(re.compile("^Prompt is too long.*Shorten it$"))
    expect(field).not_to_have_attribute("aria-invalid", "true")


def test_the_top_of_the_slider_runs_to_the_end_of_the_context(page):
    page.get_by_label("Prompt").fill("a" * 500)
    page.get_by_label("New tokens slider").press("End")
    add_options(page, ignore_eos=True)
    press(page, "Generate")
    written(page, "The context is full")
    expect(page.locator("#count")).to_have_text("12")


def test_a_reload_and_the_reference_keep_the_form(page):
    with page.expect_popup() as opened:
        page.get_by_role("link", name="API reference").click()
    assert opened.value.url == page.url + "docs"
    opened.value.close()
    page.reload()
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.get_by_label("Prompt")).to_have_value("Hi")
    expect(page.get_by_label("New tokens slider")).to_have_value("12")
    expect(page.get_by_role("radiogroup", name="Mode")).to_be_hidden()


def test_the_header_names_the_model_that_wrote_the_text(page):
    def renamed(route):
        route.fulfill(json=route.fetch().json() | {"model": "another"})

    page.route("**/info", renamed)
    press(page, "Generate")
    written(page)
    expect(page.locator("#model")).to_have_text("another")


def chosen_row(page, span):
    """The text and the percentage that the tooltip gives for what was written."""
    span.focus()
    return page.locator("#alternatives .chosen > *").all_text_contents()


def percent(*tokens):
    probability = exp(sum(token.logprob for token in tokens))
    return "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def test_text_that_was_held_back_keeps_its_own_tokens(page, server):
    dictate(server, "abcabd")
    page.get_by_label("End at").fill("abd")
    press(page, "Generate")
    assert written(page, "Reached the end string") == "Hiabc"
    tokens = server.requests[-1].result().tokens
    assert [token.text for token in tokens[:3]] == ["", "", "abc"]
    rows = [chosen_row(page, span) for span in page.locator(".token").all()]
    assert rows == [[letter, percent(token)] for letter, token in zip("abc", tokens, strict=False)]


def test_a_character_of_several_tokens_has_readable_alternatives(page, server):
    dictate(server, "é🙂<|endoftext|>a")
    add_options(page, ignore_eos=True, max_new_tokens=8)
    press(page, "Generate")
    written(page, re.compile("full"))
    tokens = server.requests[-1].result().tokens
    spans = page.locator(".token")
    expect(spans).to_have_text(["é", "🙂", "a"])
    assert chosen_row(page, spans.nth(2)) == ["a", percent(tokens[7])]
    assert chosen_row(page, spans.nth(1)) == ["🙂", percent(*tokens[2:6])]
    labels = page.locator(".choice code").all_text_contents()
    assert len(set(labels)) == 6
    assert "\ufffd" not in "".join(labels)


@pytest.mark.parametrize("size", [(1280, 800), (320, 640)])
def test_new_text_and_errors_arrive_in_sight(page, server, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.get_by_label("Prompt").fill("A line\n" * 13)
    dictate(server, "a\n" * 5 + "bc")
    page.get_by_label("Seed").press("Control+Enter")
    written(page)
    last = page.locator(".token").last
    expect(last).to_be_in_viewport(ratio=1)

    last.focus()
    expect(page.get_by_role("tooltip")).to_be_visible()
    page.locator("#sheet").evaluate("sheet => sheet.scrollTop = -sheet.scrollHeight")
    expect(page.get_by_role("tooltip")).to_be_hidden()

    page.get_by_label("JSON schema").fill("{")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("JSON schema is not valid JSON")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


def test_a_frozen_server_is_given_up_on(page, server):
    page.clock.install()
    start_held(page, server)
    wait_until(lambda: server.gate.blocked)
    while page.get_by_role("status").text_content() == "Generating…":
        page.clock.fast_forward(30_000)
    assert written(page, "Failed").startswith("Hib")
    expect(page.get_by_role("alert")).to_contain_text("sent nothing for 30 seconds")
    server.expect_cancellation()


def test_replay_sends_the_seed_of_the_snippet(page):
    press(page, "Generate")
    written(page)
    for typed, seed in [("7", 7), ("", 7), ("-1", 7)]:
        page.get_by_label("Seed").fill(typed)
        expect(page.locator("#snippet")).to_contain_text(f'"seed": {seed},')
        with page.expect_request("**/generate") as sent:
            press(page, "Replay")
        assert sent.value.post_data_json["seed"] == seed
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_escape_closes_the_alternatives_before_it_stops_anything(page, server):
    start_held(page, server)
    page.locator(".token").first.focus()
    expect(page.get_by_role("tooltip")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()
    server.gate.open()
    assert written(page) == "Hi" + "b" * 12


@pytest.fixture
def locked(tab):
    with watched(api_keys=(KEY,)) as server:
        tab.goto(server.url)
        expect(tab.get_by_label("API key")).to_be_focused()
        yield server


def test_the_page_asks_for_the_key(tab, locked):
    unlock(tab, "guess")
    expect(tab.get_by_role("alert")).to_contain_text("does not accept this API key")
    describe_request(tab)
    press(tab, "Generate")
    written(tab, "")
    tab.get_by_label("API key").fill(KEY)
    press(tab, "Generate")
    expect(tab.get_by_label("API key")).to_be_hidden()
    assert written(tab) == "Hi" + locked.model.generate("Hi", **SAMPLING).text


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_a_copied_snippet_runs_and_has_no_key_in_it(tab, locked, language):
    unlock(tab, KEY)
    expect(tab.get_by_label("API key")).to_be_hidden()
    describe_request(tab, AWKWARD)
    schema = {"enum": [[True, None]], "default": 2**63 + 1}
    tab.get_by_label("JSON schema").fill(json.dumps(schema))
    printed = run_snippet(tab, language)
    assert locked.prompts == [locked.model.tokenizer.encode(AWKWARD)]
    assert str(2**63 + 1) in tab.locator("#snippet").text_content()
    assert locked.model.generate(AWKWARD, **SAMPLING, json_schema=schema).text in printed
