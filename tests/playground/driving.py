"""What the tests do to a page, and to the server behind it."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.chat import Script

KEY = "open sésame"
AWKWARD = "it's \"$(echo no)\" `echo no` $HOME \\n \\ !! '''\n\t\u2028🙂 </pre>"


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def add_options(page, **options):
    """Slip options that the page has no control for into its requests."""
    page.route(
        re.compile("/(generate|completions)$"),
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | options)),
    )


def dictate(server, *answers):
    """Make the model write these answers, one for each request, with its own probabilities."""
    engine, tokenizer, unsaid = server.model.engine, server.model.tokenizer, list(answers)
    submit_all = engine.submit_all

    def scripted(*arguments, **keywords):
        ids = [*tokenizer.encode(unsaid.pop(0), False), *tokenizer.end_tokens]
        return submit_all(*arguments, **keywords | {"constraint": Script(ids, tokenizer.size)})

    engine.submit_all = scripted


def run_snippet(page, language):
    """Copy the page's code, and return what it prints."""
    if language == "curl" and not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    page.get_by_label(language, exact=True).check()
    press(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    snippet = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in snippet
    program = "sh" if language == "curl" else sys.executable
    environment = os.environ | {"INKSTREAM_API_KEY": KEY}
    return subprocess.check_output([program, "-c", snippet], env=environment).decode()


def spills(page):
    """Whatever sticks out of the window, or into the side padding of its card."""
    return page.evaluate("""() => [
        ...(document.documentElement.scrollWidth > innerWidth ? ["the page"] : []),
        ...[...document.querySelectorAll(".card :is(button, textarea, input, p, dd, .token)")]
            .filter((part) => part.checkVisibility())
            .filter((part) => part.id !== "error" && part.getBoundingClientRect().right
                > part.closest(".card").getBoundingClientRect().right - 4)
            .map((part) => part.outerHTML),
    ]""")
