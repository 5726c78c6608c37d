"""An embedding model at a later start, and on the command line."""

import subprocess
import sys

import pytest
import torch

from inkstream import load
from tests.support.cli import complaint_of, run_command
from tests.support.embedding import save_embedder

PROGRAM = """
import sys, inkstream
with inkstream.load(sys.argv[1]) as model:
    print(model.embed(["A text"], prompt_name="query").tolist())
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_embedder(folder)
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Q: "}}')
    return folder


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is probed with torch")
def test_a_later_start_needs_no_torch_and_gives_the_same_bits(folder):
    with load(folder) as model:
        first = model.embed(["Q: A text"]).tolist()
    later = subprocess.run([sys.executable, "-c", PROGRAM, folder], capture_output=True, text=True)
    assert later.stdout.strip() == str(first), later.stderr


def test_commands_that_generate_refuse_it(folder, tmp_path, capsys):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"prompt": "Once"}\n')
    for command in (
        ["generate", "Once", "--model", folder],
        ["generate", "Once", "--chat", "--model", folder],
        ["chat", folder],
        ["batch", rows, "--out", out, "--model", folder],
    ):
        assert "is an embedding model" in complaint_of(run_command(capsys, *command))


def test_a_server_that_only_embeds_refuses_defaults_for_generating(folder, capsys):
    outcome = run_command(capsys, "serve", folder, "--port", "0", "--default", "top_k=5")
    assert "--default is for a model that generates" in complaint_of(outcome)
