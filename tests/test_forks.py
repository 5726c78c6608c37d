"""A forked child can load a model of its own, whatever its parent has done with torch."""

import subprocess
import sys

from tests.support.checkpoints import save_random

# A program of its own, so that the first fork precedes the import, and children exit in full.
PROGRAM = """
import os, signal, sys
import torch

def in_child(check):
    if not (child := os.fork()):
        signal.alarm(150)
        check()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def load(precision):
    import inkstream
    return inkstream.load(sys.argv[1], device="cpu", precision=precision, threads=2)

def answer(model):
    return model.generate([1, 2, 3], seed=1, logprobs=2, ignore_eos=True).tokens

def loads():
    assert len(answer(load(32))) == 16
    assert torch.get_num_threads() == 2

def loads_the_same_and_is_refused_its_parents():
    for precision, model in models.items():
        assert answer(load(precision)) == answers[precision]
        try:
            answer(model)
        except Exception as error:
            assert "fork" in str(error)
        else:
            raise AssertionError("the parent's model answered")

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
in_child(loads)

models = {precision: load(precision) for precision in (16, 8, 32)}
answers = {precision: answer(model) for precision, model in models.items()}
in_child(loads_the_same_and_is_refused_its_parents)
assert {precision: answer(model) for precision, model in models.items()} == answers
"""


def test_a_forked_child_loads_its_own_model_and_leaves_its_parents_alone(tmp_path):
    save_random(tmp_path, n_embd=128, n_layer=1)  # large enough for torch to use its threads
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
