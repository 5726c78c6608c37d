"""The exit status of `inkstream serve` as a real process, whose stderr nobody reads."""

import re
import subprocess
import sys
from contextlib import contextmanager

from tests.support.checkpoints import save_random
from tests.support.http import client_of
from tests.support.serving import PATIENCE_SECONDS

PROGRAM = """
import threading
from inkstream.engine import engine
from inkstream.engine.loop import StepLoop
from inkstream_cli import main

engine.STUCK_AFTER_SECONDS = 1
StepLoop.step = lambda loop: {}
main()
"""


@contextmanager
def process_whose_steps(do, folder, *flags):
    save_random(folder)
    command = [sys.executable, "-c", PROGRAM.format(do), "serve", folder, "--port=0", *flags]
    command += ["--device=cpu", "--precision=32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))
            with client_of(url[0]) as client:
                yield process, client
        finally:
            process.kill()


def streaming(client):
    return client.stream("POST", "/generate", json={"prompt": "a", "stream": True})


def test_sigterm_exits_with_0_even_when_the_log_is_blocked(tmp_path):
    idling = "threading.Event().wait(0.01)"
    with process_whose_steps(idling, tmp_path, "--drain-seconds=0.1") as (process, client):
        for _ in range(500):  # more lines than a pipe holds
            assert client.get("/health", headers={"X-Request-Id": "x" * 64}).is_success
        with streaming(client) as response:
            process.terminate()
            assert b"event: error" in response.read()
        assert process.wait(PATIENCE_SECONDS) == 0


def test_a_stuck_engine_exits_with_1(tmp_path):
    with process_whose_steps("threading.Event().wait()", tmp_path) as (process, client):
        with streaming(client) as response:
            assert b"is stuck" in response.read()
        assert (
            "inkstream: the engine has failed" in process.communicate(timeout=PATIENCE_SECONDS)[1]
        )
        assert process.returncode == 1
