"""What can be known of the image without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import httpx
import pytest

from inkstream.checkpoints.native import write_checkpoint
from tests.support.models import byte_tokenizer, random_gpt
from tests.support.serving import PATIENCE_SECONDS, wait_until

ROOT = Path(__file__).parents[1]
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def instructions(keyword):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def command_of(keyword):
    (instruction,) = instructions(keyword)
    return json.loads(instruction[instruction.index("[") :])


def test_hadolint_passes():
    hadolint = shutil.which("hadolint", path=PATH)
    assert hadolint, "hadolint comes with the dev extra"
    done = subprocess.run([hadolint, "Dockerfile"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_build_context_is_just_what_is_copied():
    copies = [line.split() for line in instructions("COPY") if not line.startswith("--from")]
    copied = {source for *sources, _ in copies for source in sources}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert all((ROOT / source).exists() for source in copied)


@pytest.mark.parametrize(
    ("device", "cuda", "index"),
    [("cuda", "13.0", ""), ("cuda", "12.6", "cu126"), ("cpu", "13.0", "cpu"), ("cuda", "12", None)],
)
def test_build_arguments_choose_torchs_index_or_are_refused(device, cuda, index):
    stand_ins = 'python() { :; }; pip() { echo "$PIP_INDEX_URL"; }; '
    command, arguments = stand_ins + instructions("RUN")[0], {"DEVICE": device, "CUDA": cuda}
    done = subprocess.run(command, shell=True, env=arguments, capture_output=True, text=True)
    chosen = None if done.returncode else done.stdout.strip().rpartition("/")[2]
    assert chosen == index


def test_the_entry_point_serves_its_arguments_passes_the_health_check_and_stops(tmp_path):
    (volume,) = instructions("VOLUME")
    settings = instructions("ENV")[-1].replace(volume, str(tmp_path)).split()
    environment = {"PATH": PATH, **dict(setting.split("=") for setting in settings)}
    assert environment["INKSTREAM_HOST"] == "0.0.0.0"
    assert environment["INKSTREAM_CPU_FALLBACK"] == "off"
    write_checkpoint(tmp_path / "model", random_gpt(), byte_tokenizer())
    flags = "--host", "127.0.0.1", "--port", "0", "--precision", "32", "--api-key", "secret"
    command, log = [*command_of("ENTRYPOINT"), tmp_path / "model", *flags], tmp_path / "log"

    def health_check():
        check = command_of("HEALTHCHECK")
        return subprocess.run(check, env=environment, capture_output=True).returncode

    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stderr=errors) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or "back end" in log.read_text())
            assert server.poll() is None, log.read_text()
            url = httpx.URL(re.search(r"http://[\d.:]+", log.read_text())[0])
            environment["INKSTREAM_PORT"] = str(url.port)
            assert health_check() == 0
            assert httpx.get(url.join("/info"), trust_env=False).status_code == 401
            server.terminate()
            server.wait(PATIENCE_SECONDS)
        finally:
            server.kill()
    assert "Traceback" not in log.read_text()
    assert health_check() == 1
