"""A run's folder: the best checkpoint so far, and beside it what resuming needs.

The latest weights, the optimiser's state and the step share one file, so they always agree.
The best loss is kept with the best weights, for the same reason.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import load_file, save

from inkstream.checkpoints.files import CONFIG, WEIGHTS, current, read_settings, reading
from inkstream.checkpoints.native import MODEL_TYPE, checkpoint_files, write_checkpoint
from inkstream.checkpoints.writing import (
    PARTIAL,
    finish_replacing,
    replace_model,
    write_file,
    writing,
)
from inkstream.errors import CheckpointError
from inkstream.text.characters import character_tokenizer
from inkstream.training.settings import TrainingSettings
from inkstream.training.trainer import Trainer

STATE = "optimizer.safetensors"


class _Note(BaseModel):
    """Kept as JSON in a safetensors file's metadata, under `training`."""

    def as_metadata(self) -> dict[str, str]:
        return {"training": self.model_dump_json()}

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path), safe_open(path, "pt") as file:
            return cls.model_validate_json(file.metadata()["training"])


class Evaluation(_Note):
    step: int
    validation_loss: float


class Bookmark(_Note):
    step: int
    text_digest: str
    settings: TrainingSettings


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_free(self, overwrite: bool) -> None:
        """Only a checkpoint of Inkstream's own is ever replaced, and only when asked."""
        with writing(self.path):
            if not self.path.exists() or all(f.suffix == PARTIAL for f in self.path.iterdir()):
                return
        if (
            read_settings(current(self.path) / CONFIG, optional=True).get("model_type")
            != MODEL_TYPE
        ):
            raise CheckpointError(f"{self.path} holds other files. Give `out` a new folder")
        if not overwrite:
            raise CheckpointError(
                f"{self.path} already holds a model. "
                "Continue it with `resume`, replace it with `overwrite`, or choose another `out`"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other runs out. The lock ends with the process at the latest."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"another run is training into {self.path}. Stop it, or choose another `out`"
                ) from None
            finish_replacing(self.path)
            yield
        finally:
            os.close(descriptor)

    def begin(self, trainer: Trainer, first: Evaluation) -> None:
        """Replace an earlier run's model and state with this run's, all at once."""
        tokenizer = character_tokenizer(trainer.corpus.alphabet)
        files = checkpoint_files(self.path, trainer.model, tokenizer, first.as_metadata())
        replace_model(self.path, files | {STATE: _state_file(trainer)})

    def save_best(self, trainer: Trainer, best: Evaluation) -> None:
        tokenizer = character_tokenizer(trainer.corpus.alphabet)
        write_checkpoint(self.path, trainer.model, tokenizer, best.as_metadata())

    def best(self) -> Evaluation:
        return Evaluation.read(current(self.path) / WEIGHTS)

    def save_state(self, trainer: Trainer) -> None:
        write_file(self.path / STATE, _state_file(trainer))

    def bookmark(self) -> Bookmark:
        if not (path := current(self.path) / STATE).exists():
            raise CheckpointError(
                f"{self.path} has no run to resume: {STATE} is missing. "
                "Leave `resume` out, and add `overwrite` if it holds a model to replace"
            )
        return Bookmark.read(path)

    def restore(self, trainer: Trainer) -> None:
        with reading(self.path / STATE):
            trainer.restore(self.bookmark().step, load_file(self.path / STATE))


def _state_file(trainer: Trainer) -> bytes:
    bookmark = Bookmark(
        step=trainer.step, text_digest=trainer.corpus.digest, settings=trainer.settings
    )
    return save(trainer.state(), bookmark.as_metadata())
