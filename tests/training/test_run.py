import errno
import itertools
import os
import shutil
from contextlib import contextmanager, suppress

import httpx
import pytest
import torch

from inkstream import InkstreamError, load
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.training.folder import STATE, RunFolder
from inkstream.training.run import open_run
from tests.support.serving import serving
from tests.training.support import TEXT, TINY, contents, train, write_text


class KilledError(BaseException):
    """Nothing in a run catches this."""


@contextmanager
def failing_at(moment, fault):
    """Raise `fault` in place of one change to the disk. After a kill, nothing is tidied up."""
    moments, failed = itertools.count(), []

    def failing(change):
        def attempt(*arguments, **settings):
            if next(moments) == moment or (failed and fault is KilledError):
                failed.append(moment)
                raise fault
            return change(*arguments, **settings)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        for name in ("fsync", "replace", "link", "unlink", "rmdir"):
            patch.setattr(os, name, failing(getattr(os, name)))
        yield failed


def test_every_few_steps_and_the_last_are_evaluated(text, out):
    reports = train(text, out, steps=10)
    assert [report.step for report in reports if report.evaluation] == [0, 4, 8, 10]
    assert contents(out).keys() == {"config.json", "model.safetensors", "tokenizer.json", STATE}


def test_the_best_checkpoint_is_kept_rather_than_the_last(tmp_path, out):
    text = write_text(tmp_path, "ab" * 450 + "aabb" * 25)  # what it learns is wrong at the end
    reports = train(text, out, steps=40)
    evaluations = [report.evaluation for report in reports if report.evaluation]
    best = min(evaluations, key=lambda evaluation: evaluation.validation_loss)
    assert RunFolder(out).best() == best != evaluations[-1]
    with open_run(text, out, resume=True, device="cpu") as run:
        run.trainer.model.load_state_dict(read_checkpoint(out).weights)
        assert run.trainer.validation_loss() == best.validation_loss


@pytest.mark.parametrize("variant", ["gpt2", "sinusoidal"])
@pytest.mark.parametrize("stop_at", [2, 6])
def test_a_resumed_run_ends_exactly_like_an_unbroken_one(tmp_path, text, out, variant, stop_at):
    whole = train(text, tmp_path / "whole", variant=variant, dropout=0.2)
    train(text, out, stop_at, variant=variant, dropout=0.2)
    assert train(text, out, resume=True)[-6:] == whole[-6:]
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("fault", "layers"),
    [(KilledError, 2), (OSError(errno.ENOSPC, "No space left"), 1)],
    ids=["killed", "full-disk"],
)
def test_a_fault_at_any_moment_leaves_a_whole_run_old_or_new(tmp_path, text, fault, layers):
    old, new, short = tmp_path / "old", tmp_path / "new", {"steps": 4}
    train(text, old, layers=layers, seed=1, **short)
    train(text, new, **short)
    endings = []
    for moment in itertools.count():
        out = shutil.copytree(old, tmp_path / str(moment))
        with failing_at(moment, fault) as failed, suppress(KilledError, InkstreamError):
            train(text, out, overwrite=True, **short)
        if not failed:
            break
        assert all(weight.isfinite().all() for weight in read_checkpoint(out).weights.values())
        train(text, out, resume=True)
        endings.append([contents(old), contents(new)].index(contents(out)))
    assert endings == sorted(endings)
    assert set(endings) == {0, 1}


def test_a_full_disk_is_named_and_loses_nothing(text, out, monkeypatch):
    train(text, out, stop_at=4)
    before = contents(out)

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(InkstreamError, match=r"cannot be written \(No space left"):
        train(text, out, resume=True)
    assert contents(out) == before


def test_a_finished_run_can_be_given_more_steps(text, out):
    train(text, out)
    assert train(text, out, resume=True, layers=TINY["layers"]) == []
    assert [report.step for report in train(text, out, resume=True, steps=14)] == [13, 14]


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (TEXT, {}, "already holds a model.*`resume`.*`overwrite`"),
        (TEXT, {"resume": True, "overwrite": True}, "Give only one"),
        (TEXT, {"resume": True, "batch_size": 5}, "`batch_size` 5 is not what the run"),
        (TEXT, {"resume": True, "steps": 7}, "already at step 8"),
        (TEXT[::-1], {"resume": True}, "trained on another text"),
        ("short", {"overwrite": True}, "too short"),
        (TEXT, {"overwrite": True, "prompt": "Zebra"}, "'Z'"),
    ],
    ids=["exists", "both", "changed", "past", "other-text", "short", "prompt"],
)
def test_a_refusal_leaves_the_folder_as_it_was(tmp_path, text, out, content, fields, message):
    train(text, out, stop_at=8)
    before = contents(out)
    with pytest.raises(InkstreamError, match=message):
        train(write_text(tmp_path, content), out, **fields)
    assert contents(out) == before


def test_overwrite_replaces_a_model(tmp_path, text, out):
    train(text, tmp_path / "fresh")
    train(text, out, layers=2)
    train(text, out, overwrite=True)
    assert contents(out) == contents(tmp_path / "fresh")


def test_even_overwrite_spares_a_folder_of_other_files(text, out):
    out.mkdir()
    (out / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InkstreamError, match="holds other files"):
        train(text, out, overwrite=True)
    assert contents(out) == {"config.json": b'{"model_type": "gpt2"}'}


def test_out_must_be_a_folder(text):
    with pytest.raises(InkstreamError, match="Not a directory"):
        train(text, text, overwrite=True)


def test_two_runs_cannot_share_a_folder(text, out):
    with open_run(text, out, **TINY), pytest.raises(InkstreamError, match="another run"):
        train(text, out)


def test_a_missing_or_damaged_state_is_named(text, out):
    with pytest.raises(InkstreamError, match="no run to resume"):
        train(text, out, resume=True)
    train(text, out, stop_at=0)
    os.truncate(out / STATE, 5000)
    with pytest.raises(InkstreamError, match=f"{STATE} cannot be read"):
        train(text, out, resume=True)


def test_a_run_that_diverges_stops_and_keeps_its_best(text, out):
    with pytest.raises(InkstreamError, match=r"diverged.*learning_rate"):
        train(text, out, learning_rate=1e20)
    assert RunFolder(out).best().step == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_moves_between_the_gpu_and_the_cpu(tmp_path, text, out):
    expected = train(text, tmp_path / "whole")[-1].evaluation.validation_loss
    train(text, out, stop_at=4, device="cuda")
    train(text, out, stop_at=8, resume=True)
    with open_run(text, out, resume=True, device="cuda") as run:
        assert list(run.steps())[-1].evaluation.validation_loss == pytest.approx(expected, abs=0.01)
        assert set(run.sample()) <= set(TEXT)


def test_a_trained_model_is_served(text, out, any_backend):
    train(text, out, context=64)
    body = {"prompt": "7 猫", "max_new_tokens": 100, "seed": 0}
    with load(out, **any_backend) as model, serving(model) as url:
        slid, refused, unknown = (
            httpx.post(f"{url}/generate", json=body | change)
            for change in (
                {"overflow": "slide", "stream": True},
                {"overflow": "error"},
                {"prompt": "7 犬"},
            )
        )
    assert (slid.text.count("event: token"), slid.text.count("event: done")) == (100, 1)
    assert (refused.status_code, unknown.status_code) == (422, 422)
    assert 'overflow to "slide"' in refused.json()["error"]["message"]
    assert "'犬' (U+72AC)" in unknown.json()["error"]["message"]
