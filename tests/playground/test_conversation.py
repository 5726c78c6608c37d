"""The page as a conversation, in front of a model that has a chat template."""

import json
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.chat.families import FAMILIES
from tests.client.servers import Watched
from tests.playground.driving import AWKWARD, add_options, dictate, press, run_snippet, spills
from tests.support.chat import chat_model, marked_tokenizer
from tests.support.serving import Gate, serving

TEMPLATE, MARKERS = FAMILIES["JSON in tags"]


@contextmanager
def chatting(**settings):
    gate, tokenizer = Gate(), marked_tokenizer(TEMPLATE, added=MARKERS)
    with chat_model(tokenizer, wrap=gate.around) as model, serving(model, **settings) as url:
        try:
            yield Watched(url, model, gate)
        finally:
            gate.open()


@pytest.fixture
def server():
    with chatting() as server:
        yield server


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    expect(tab.get_by_label("Message")).to_be_focused()
    return tab


def answered(page, action):
    """The body of the request that `action` sends, once it has been answered."""
    with page.expect_request("**/chat/completions") as sent:
        action()
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return sent.value.post_data_json


def say(page, text):
    page.get_by_label("Message").fill(text)
    return answered(page, lambda: page.keyboard.press("Enter"))


def shown(page):
    return page.locator(".question p, .reply .passage").all_text_contents()


def said(request):
    return [message["content"] for message in request["messages"]]


def test_a_follow_up_carries_the_conversation_which_outlives_a_reload(page, server):
    markup = "<img src=x> &amp; 🙂"
    dictate(server, markup, "Two", "Three")
    page.get_by_label("System").fill("Be brief")
    say(page, "<b>1</b>")
    expect(page.get_by_label("Message")).to_be_empty()
    say(page, "2")
    expect(page.get_by_role("status")).to_have_text("Finished")
    expect(page.locator("#count")).to_have_text("4")
    turns = ["system: Be brief", "user: <b>1</b>", f"assistant: {markup}", "user: 2", "assistant: "]
    prompt = server.model.tokenizer.decode(server.prompts[-1])
    assert prompt == "<|im_end|>".join(f"<|im_start|>{turn}" for turn in turns)
    assert shown(page) == ["<b>1</b>", markup, "2", "Two"]
    assert page.locator("main img, main b").count() == 0

    page.locator(".token").last.hover()
    expect(page.locator("#alternatives .chosen code")).to_have_text("o")

    page.reload()
    assert said(say(page, "3")) == ["Be brief", "<b>1</b>", markup, "2", "Two", "3"]
    press(page, "New chat")
    assert shown(page) == []
    expect(page.get_by_role("button", name="Regenerate")).to_be_disabled()


def test_regenerate_draws_a_seed_and_replay_keeps_it(page):
    page.get_by_label("New tokens", exact=True).fill("12")
    add_options(page, regex="[a-z]{20}")
    say(page, "Hi")
    page.get_by_label("Message").fill("a draft")
    answers = [shown(page)]
    for button in ("Regenerate", "Replay"):
        assert said(answered(page, lambda button=button: press(page, button))) == ["Hi"]
        answers.append(shown(page))
    assert answers[0] != answers[1] == answers[2]
    expect(page.get_by_label("Message")).to_have_value("a draft")


def test_an_edit_replaces_what_follows_it_but_only_once_it_is_accepted(page, server):
    dictate(server, "A", "B", "C", "D")
    for text in "123":
        say(page, text)
    field, edit = page.get_by_label("Message"), page.get_by_role("button", name="Edit").nth(1)
    edit.click()
    expect(field).to_have_value("2")
    press(page, "Cancel")
    expect(field).to_be_empty()
    edit.click()
    say(page, "long" * 5000)
    advice = re.compile("^The conversation is too long.*start a new chat$")
    expect(page.get_by_role("alert")).to_have_text(advice)
    expect(field).to_have_value("long" * 5000)
    assert shown(page) == list("1A2B3C")
    assert said(say(page, "4")) == list("1A4")
    assert shown(page) == list("1A4D")


def test_reasoning_is_folded(page, server):
    dictate(server, "<think>\nLet me see\n</think>\n\nYes")
    say(page, "Well?")
    assert shown(page) == ["Well?", "Yes"]
    expect(page.locator(".token")).to_have_text(list("Yes"))
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see")).to_be_visible()


def test_a_stopped_reply_stays_in_the_conversation(page, server):
    dictate(server, "abcdefgh", "B")
    server.gate.allow(4)
    page.get_by_label("Message").fill("1")
    press(page, "Send")
    expect(page.locator(".token").first).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    server.expect_cancellation()
    begun = shown(page)[1]
    assert said(say(page, "2")) == ["1", begun, "2"]


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_a_schema_shapes_the_reply_and_the_snippet_repeats_it(page, server, language):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    page.get_by_label("JSON schema").fill(json.dumps(schema))
    say(page, AWKWARD)
    assert json.loads(shown(page)[1]) in ({"ok": True}, {"ok": False})
    run_snippet(page, language)
    first, second = (request.result() for request in server.requests)
    assert server.prompts[0] == server.prompts[1]
    assert (first.text, first.seed) == (second.text, second.seed)


def test_each_mode_keeps_its_text_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    dictate(server, "W" * 100, " more")
    say(page, "W" * 100)
    assert spills(page) == []
    expect(page.locator(".token").last).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    page.get_by_label("Completion").check()
    press(page, "Generate")
    expect(page.locator("#output")).to_contain_text("letter and more")
    page.get_by_role("radio", name="Chat").check()
    expect(page.locator(".question")).to_be_visible()
    expect(page.locator("#count")).to_have_text("101")


def test_the_form_starts_from_the_defaults_of_the_server_and_can_undo_them(tab):
    with chatting(defaults={"temperature": 0.3}) as server:
        dictate(server, "A")
        tab.goto(server.url)
        field = tab.get_by_label("Temperature", exact=True)
        expect(field).to_have_value("0.3")
        field.fill("1")
        assert say(tab, "Hi")["temperature"] == 1
