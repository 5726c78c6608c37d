"""A later start gives the bits of the first without torch, and never those of an older model."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from inkstream import load, progress
from inkstream.backends import fit
from inkstream.backends.cpu import speculation
from inkstream.errors import CheckpointError, DeviceError
from inkstream.loading import identity, weight_cache
from inkstream.loading import model as loading
from tests.support.checkpoints import edit_json, edit_weights, save_random
from tests.support.http import client_of

OPTIONS = {"seed": 1, "logprobs": 3, "max_new_tokens": 24, "ignore_eos": True}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

PROGRAM = f"""
import sys
import inkstream, inkstream_cli, inkstream_server.app, inkstream_server.hosting.server
import inkstream_cli.commands.chat, inkstream_cli.commands.serve

rows, *folders = sys.argv[1:]
for folder in folders:
    with inkstream.load(folder) as model:
        print(model.generate("Once", **{OPTIONS}).tokens)
        model.chat("Hello", max_new_tokens=4, regex="[a-z]+")
        inkstream_server.app.create_app(model)
for command in (["generate", "Once"], ["batch", rows, "--out", rows + ".out"]):
    sys.argv = ["inkstream", *command, "--model", folder]
    try:
        inkstream_cli.main()
    except SystemExit as ending:
        assert not ending.code, ending.code
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def packings(tmp_path, monkeypatch):
    """A cache for this test alone, and a list that grows each time a model is packed."""
    monkeypatch.setenv("INKSTREAM_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    calls, pack = [], loading.pack_weights
    monkeypatch.setattr(loading, "pack_weights", lambda *given: calls.append(1) or pack(*given))
    return calls


@pytest.fixture
def folder(tmp_path):
    save_random(tmp_path / "model", "llama")
    return tmp_path / "model"


def answer(folder, **settings):
    with load(folder, device="cpu", **settings) as model:
        return model.generate("Once", **OPTIONS).tokens


def doubled(tensors):
    return {name: 2 * tensor for name, tensor in tensors.items()}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is probed with torch")
def test_a_later_start_needs_no_torch_and_gives_the_same_bits(tmp_path):
    folders = [tmp_path / kind for kind in ("gpt2", "llama", "lfm2")]
    for folder in folders:
        layers = {"layer_types": ["conv", "full_attention"]} if folder.name == "lfm2" else {}
        save_random(folder, folder.name, **layers)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    first = [str(answer(folder)) for folder in folders]
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Once"}\n')
    later = subprocess.run(
        [sys.executable, "-c", PROGRAM, rows, *folders], capture_output=True, errors="replace"
    )
    assert later.returncode == 0, later.stderr
    assert later.stdout.split("\n")[: len(first)] == first


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_server_sheds_torch_after_its_first_start(folder):
    command = [sys.executable, "-m", "inkstream_cli", "serve", folder, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))
            with client_of(url[0]) as client:
                served = client.post("/generate", json={"prompt": "Once", **OPTIONS}).json()
            assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
        finally:
            server.kill()
    with load(folder, device="cpu", weight_cache_mb=0) as model:
        assert served["text"] == model.generate("Once", **OPTIONS).text
        assert not model.in_weight_cache


def test_a_bad_chat_template_is_refused_before_packing(folder, packings):
    with pytest.raises(CheckpointError, match="cannot use the chat template"):
        load(folder, device="cpu", chat_template=folder / "missing.jinja")
    assert not packings


def test_one_entry_serves_any_capacity(folder, packings):
    assert answer(folder, max_batch=1, threads=1) == answer(folder, max_batch=300, kv_cache_mb=1)
    assert len(packings) == 1


def test_each_precision_has_its_entry(folder, packings):
    answers = [answer(folder, precision=bits) for bits in (16, 8, 4, 16, 8, 4)]
    assert answers[:3] == answers[3:]
    assert len(set(map(str, answers))) == len(packings) == 3


def test_the_draft_is_kept_while_there_is_memory_for_it(folder, packings, monkeypatch):
    monkeypatch.setattr(speculation, "CACHED_BYTES", 0)
    expected = answer(folder, speculation="off")
    for fits, count in [(True, 2), (True, 2), (False, 3), (False, 3), (True, 4)]:
        monkeypatch.setattr(fit, "CALIBRATION_BYTES_PER_WEIGHT", 0 if fits else 1e12)
        with load(folder, device="cpu") as model:
            assert (model.engine.backend.speculation.copy is not None) == fits
            assert model.generate("Once", **OPTIONS).tokens == expected
        assert len(packings) == count


def _new_weights_with_the_old_date(folder):
    before = (folder / "model.safetensors").stat()
    edit_weights(folder, doubled)
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def _an_adapter(folder):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    parts = {"lora_A": torch.ones(2, 32), "lora_B": torch.eye(32, 2)}
    tensors = {f"{module}.{part}.weight": tensor for part, tensor in parts.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def _a_new_config(folder):
    edit_json(folder / "config.json", rms_norm_eps=0.1)


@pytest.mark.parametrize("change", [_new_weights_with_the_old_date, _an_adapter, _a_new_config])
def test_a_changed_model_is_packed_again(change, folder):
    before = answer(folder)
    change(folder)
    assert before != answer(folder) == answer(folder, weight_cache_mb=0)


def test_a_model_that_changes_while_it_is_packed_is_not_kept(folder, tmp_path, monkeypatch):
    pack = loading.pack_weights
    monkeypatch.setattr(loading, "pack_weights", lambda *it: (pack(*it), _a_new_config(folder))[0])
    answer(folder)
    assert not (tmp_path / "cache").exists()


def test_other_code_packs_again(folder, packings, tmp_path, monkeypatch):
    answer(folder)
    copy = shutil.copytree(identity.PACKAGE, tmp_path / "copy", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(identity, "PACKAGE", copy)
    monkeypatch.setattr(identity, "_code", identity._code.__wrapped__)
    for file, count in [("engine/loop.py", 1), ("backends/cpu/formats/packing.py", 2)]:
        (copy / file).write_text("")
        answer(folder)
        assert len(packings) == count


def test_a_damaged_entry_is_replaced(folder, packings, tmp_path):
    expected = answer(folder)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert answer(folder) == answer(folder) == expected
    assert len(packings) == 2


def test_a_kept_model_that_does_not_fit_is_refused_unread(folder, monkeypatch):
    answer(folder)
    for module in (fit, weight_cache):
        monkeypatch.setattr(module, "usable_memory", lambda: 2**20)
    monkeypatch.delattr(weight_cache, "read_archive")
    with pytest.raises(DeviceError, match="Use a smaller model"):
        answer(folder)


def test_only_a_first_start_shows_progress(folder, monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    monkeypatch.setattr(progress, "LATER_SECONDS", 0)
    caplog.set_level(logging.INFO, progress.__name__)
    answer(folder)
    packing = [line for line in caplog.messages if line.startswith("Packing the weights: ")]
    shares = [int(line.split()[-1].rstrip("%")) for line in packing]
    assert shares == sorted(shares)
    assert shares[0] == 0
    assert 90 < shares[-1] < 100
    caplog.clear()
    answer(folder)
    assert not caplog.messages
