"""The page in front of several models."""

from playwright.sync_api import expect

from tests.playground.driving import press
from tests.support.chat import chat_model
from tests.support.models import tiny_model
from tests.support.serving import serving

ODD_NAME = "<b>plain</b> & co"


def test_the_chosen_model_answers_and_outlives_a_reload(tab, embedder):
    with (
        chat_model() as talk,
        tiny_model() as plain,
        serving({"find": embedder, "talk": talk, ODD_NAME: plain}) as url,
    ):
        tab.goto(url)
        expect(tab.get_by_label("Message")).to_be_focused()
        expect(tab.locator("#models option")).to_have_text(["talk", ODD_NAME])
        tab.locator("#models").select_option(ODD_NAME)
        expect(tab.locator("#snippet")).to_contain_text(f'"model": "{ODD_NAME}"')
        tab.reload()
        expect(tab.locator("#models")).to_have_value(ODD_NAME)
        expect(tab.locator("#modes")).to_be_hidden()
        press(tab, "Generate")
        expect(tab.locator("#output .token").first).to_be_attached()
        assert talk.engine.meter.generated_tokens == 0 < plain.engine.meter.generated_tokens


def test_a_server_that_only_embeds_says_so(tab, embedder):
    with serving(embedder) as url:
        tab.goto(url)
        expect(tab.get_by_role("alert")).to_contain_text("only makes embeddings")
