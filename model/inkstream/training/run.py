"""A whole run: begin or resume it, evaluate and save as it goes, and sample from its best."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from inkstream.backends.choice import resolve_device
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.errors import CheckpointError, RequestError
from inkstream.generation import generate
from inkstream.gpt import GPT
from inkstream.options import GenerateOptions
from inkstream.settings import Device
from inkstream.text.characters import character_tokenizer
from inkstream.text.tokenizer import Tokenizer
from inkstream.training.corpus import Corpus, read_corpus
from inkstream.training.folder import Evaluation, RunFolder
from inkstream.training.settings import TrainingSettings
from inkstream.training.trainer import Trainer

SAMPLE = GenerateOptions(max_new_tokens=500, temperature=0.8, top_k=40)


@dataclass(frozen=True)
class Report:
    """`loss` is that of the step's batch. `evaluation` is there if the step ended in one."""

    step: int
    loss: float | None
    evaluation: Evaluation | None


class Run:
    """Made by `open_run`. `best` describes the checkpoint that is in the folder."""

    def __init__(self, trainer: Trainer, folder: RunFolder, prompt: str | None) -> None:
        self.trainer = trainer
        self.folder = folder
        self.best: Evaluation | None = None
        prompt = prompt or _first_line(trainer.corpus, trainer.settings.context)
        alphabet = trainer.corpus.alphabet
        self._prompt = Tokenizer(character_tokenizer(alphabet), len(alphabet)).encode(prompt)

    def steps(self) -> Iterator[Report]:
        """Train to the end. A caller that leaves early can `save` the steps since the last save."""
        trainer, settings = self.trainer, self.trainer.settings
        if trainer.step == 0:
            yield Report(0, None, self._evaluate())
        while trainer.step < settings.steps:
            loss = trainer.advance()
            due = trainer.step % settings.evaluate_every == 0 or trainer.step == settings.steps
            yield Report(trainer.step, loss, self._evaluate() if due else None)

    def save(self) -> None:
        self.folder.save_state(self.trainer)

    def sample(self) -> str:
        """The prompt, and what the best checkpoint writes after it."""
        checkpoint = read_checkpoint(self.folder.path)
        model = GPT(checkpoint.config)
        model.load_state_dict(checkpoint.weights)
        device = self.trainer.device
        options = SAMPLE.model_copy(update={"seed": self.trainer.settings.seed})
        ids = generate(model.to(device), torch.tensor([self._prompt], device=device), options)
        return checkpoint.tokenizer.decode(ids[0].tolist())

    def _evaluate(self) -> Evaluation:
        trainer = self.trainer
        evaluation = Evaluation(step=trainer.step, validation_loss=trainer.validation_loss())
        if self.best is None:
            self.folder.begin(trainer, evaluation)
            self.best = evaluation
            return evaluation
        if evaluation.validation_loss < self.best.validation_loss:
            self.folder.save_best(trainer, evaluation)
            self.best = evaluation
        self.save()
        return evaluation


@contextmanager
def open_run(
    text: Path,
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    prompt: str | None = None,
    **fields: Any,
) -> Iterator[Run]:
    """Check everything before anything is written. `fields` are those of `TrainingSettings`."""
    if resume and overwrite:
        raise RequestError("`resume` continues a run and `overwrite` replaces it. Give only one")
    folder = RunFolder(out)
    if resume:
        settings = _resumed_settings(folder, fields)
    else:
        settings = TrainingSettings(**fields)
        folder.check_free(overwrite)
    place = resolve_device(device)
    run = Run(Trainer(read_corpus(text, settings.context), settings, place), folder, prompt)
    with folder.locked():
        if not resume:
            folder.check_free(overwrite)  # another run may have used it while the text was read
        elif folder.bookmark().text_digest != run.trainer.corpus.digest:
            raise CheckpointError(f"{out} was trained on another text than {text}. Give that one")
        else:
            folder.restore(run.trainer)
            run.best = folder.best()
        yield run


def _resumed_settings(folder: RunFolder, fields: dict[str, Any]) -> TrainingSettings:
    """A run keeps its settings, except that its end may be moved."""
    bookmark = folder.bookmark()
    settings = TrainingSettings(**dict(bookmark.settings) | fields)
    for name, saved in bookmark.settings:
        if name != "steps" and getattr(settings, name) != saved:
            raise RequestError(
                f"`{name}` {fields[name]} is not what the run in {folder.path} began with. "
                "Leave it out: only `steps` can change with `resume`",
                name,
            )
    if settings.steps < bookmark.step:
        raise RequestError(
            f"the run in {folder.path} is already at step {bookmark.step}. Raise `steps`", "steps"
        )
    return settings


def _first_line(corpus: Corpus, context: int) -> str:
    line, end, _ = corpus.decode(corpus.ids[:context]).partition("\n")
    return line + end
