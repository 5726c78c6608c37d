import re
import signal
import subprocess
import sys

import pytest
import torch

from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.training.folder import RunFolder
from inkstream.training.trainer import Trainer
from inkstream_cli import main
from tests.training.support import TEXT, TINY, contents, train, write_text

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `inkstream train` in this process, and returns its exit code and its output."""
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path)
    threads = torch.get_num_threads()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["inkstream", "train", "--threads=1", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().out

    yield run
    torch.set_num_threads(threads)


def test_a_run_shows_its_progress_and_ends_with_a_sample(command):
    code, output = command("text.txt", "--out", "my [bold] model", *FLAGS)
    assert code == 0
    assert f"{len(TEXT):,} characters, vocabulary {len(set(TEXT))}, 3,920 parameters" in output
    assert re.search(r"step  0/12  validation loss 3\.\d{4}\*\n", output)
    assert re.search(r"step  8/12 .* loss [\d.]+  [\d,]+ tokens/s  0:\d\d:\d\d left\n", output)
    sample = output.partition(" 0:00:00 left\n\n")[2].rpartition("\n\nThe best")[0]
    assert sample.startswith(TEXT[:16])
    assert (len(sample), set(sample) - set(TEXT)) == (16 + 500, set())
    assert output.endswith("inkstream serve 'my [bold] model'\n")


def test_flags_shape_the_model_and_the_sample(command):
    shape = ["--variant=sinusoidal", "--mlp-dimension=5", "--head-dimension=8"]
    _, output = command("text.txt", "--out=model", "--prompt=猫猫猫", *shape, *FLAGS)
    config = read_checkpoint("model").config
    assert (config.positions, config.mlp_width, config.head_dimension) == ("sinusoidal", 5, 8)
    assert "\n\n猫猫猫" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.txt"], "gone.txt cannot be read (No such file"),
        (["text.txt", "--context=500"], "text.txt is too short"),
        (
            ["gone.txt", "--steps=9", "--warmup-steps=200"],
            "--steps 9 must exceed the 200 warm-up steps",
        ),
        (["text.txt", "--heads=3"], "dimension 128 must divide by heads 3"),
        (["text.txt", "--learning-rate=nan"], "--learning-rate: Input should be a finite number"),
        (["text.txt", f"--dimension={2**50}"], "does not fit in memory"),
        (["text.txt", "--resume"], "model has no run to resume"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(command, tmp_path, arguments, message):
    complaint, output = command(*arguments, "--out=model")
    assert message in complaint
    assert ("\n" in complaint, output, (tmp_path / "model").exists()) == (False, "", False)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_process_is_resumed(command, tmp_path, ending):
    arguments = ["train", "text.txt", "--out=model", "--threads=1", "--device=cpu", *FLAGS]
    arguments += ["--steps=100000", "--evaluate-every=1"]  # mostly saving, when the signal comes
    launch = [sys.executable, "-m", "inkstream_cli", *arguments]
    with subprocess.Popen(launch, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            assert any(" 3/100000" in line for line in process.stdout)
            process.send_signal(ending)
            farewell, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    step = RunFolder(tmp_path / "model").bookmark().step
    assert step >= 3
    if ending == signal.SIGINT:
        assert process.returncode == 130
        assert f"step {step}. Continue with: inkstream train text.txt --out model --re" in farewell
    code, output = command("text.txt", "--out=model", "--resume", f"--steps={step + 2}")
    assert code == 0
    assert f"Resuming from step {step}\n" in output


def test_a_signal_between_evaluations_loses_no_step(command, tmp_path, monkeypatch):
    advance = Trainer.advance

    def advance_and_signal(trainer):
        if trainer.step == 5:
            signal.raise_signal(signal.SIGTERM)
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", advance_and_signal)
    assert command("text.txt", "--out=model", "--device=cpu", *FLAGS)[0] == 130
    assert (
        "Resuming from step 6\n"
        in command("text.txt", "--out=model", "--device=cpu", "--resume")[1]
    )
    monkeypatch.setattr(Trainer, "advance", advance)
    train(tmp_path / "text.txt", tmp_path / "whole")
    assert contents(tmp_path / "model") == contents(tmp_path / "whole")
