"""Servers for the client and the playground to talk to, each on a port of its own."""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.models import tiny_model
from tests.support.serving import Gate, serving, wait_until

LONG = {"prompt": "a", "max_new_tokens": 400, "ignore_eos": True}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": 0}
SUMMARY = {"text": "a", "finish_reason": "length", "seed": 1, "usage": USAGE}


def saying(text):
    """Options that leave a model no choice but to write `text`."""
    regex = re.sub(r"\W", lambda character: rf"\x{{{ord(character[0]):x}}}", text)
    return {"regex": regex, "max_new_tokens": 200}


class Watched:
    """The real server around a tiny model, with its engine's requests in view."""

    def __init__(self, url, model, gate):
        self.url = url
        self.model = model
        self.gate = gate
        self.prompts = []
        self.requests = []
        submit_all = model.engine.submit_all

        def recording_submit(submissions, *arguments, **keywords):
            self.prompts += [each.prompt for each in submissions]
            self.requests += (futures := submit_all(submissions, *arguments, **keywords))
            return futures

        model.engine.submit_all = recording_submit

    def expect_cancellation(self):
        """The gate holds the last request, so only its client's leaving can have ended it."""
        wait_until(self.requests[-1].cancelled)
        self.gate.open()
        wait_until(lambda: self.model.engine.stats().running == 0)

    def fail_engine(self):
        """Shut the engine down under its requests. `close` itself waits for the held step."""
        threading.Thread(target=self.model.close).start()
        wait_until(lambda: not self.model.engine.healthy)


@contextmanager
def watched(api_keys=(), **model_settings):
    gate = Gate()
    with (
        tiny_model(wrap=gate.around, device="cpu", precision=32, **model_settings) as model,
        serving(model, api_keys=api_keys) as url,
    ):
        try:
            yield Watched(url, model, gate)
        finally:
            gate.open()


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n"


@dataclass
class Reply:
    status: int
    body: str
    headers: dict = field(default_factory=dict)


HANG_UP = None


def events(*parts, **headers):
    return Reply(200, "".join(parts), {"Content-Type": "text/event-stream", **headers})


@contextmanager
def scripted(*replies):
    """For what a sound server never does. Yields a URL, and the replies not yet given."""
    unsent = list(replies)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (reply := unsent.pop(0)) is not HANG_UP:
                self.send_response_only(reply.status)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.body.encode())

        do_GET = do_POST = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", unsent
        finally:
            server.shutdown()
