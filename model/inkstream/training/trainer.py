"""A model, its optimiser and the training step. No files are touched here.

Whatever is random in a step comes from the seed and the step's number alone. So the weights and
AdamW's averages are all that it takes to go on exactly as if a run had never stopped.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_

from inkstream.errors import InkstreamError
from inkstream.generation import evaluating
from inkstream.gpt import GPT
from inkstream.training.corpus import Corpus, Ids
from inkstream.training.settings import TrainingSettings

ADAMW_AVERAGES = ("exp_avg", "exp_avg_sq")


class Trainer:
    """`step` counts the steps that are finished. Torch's global generator is reseeded."""

    def __init__(self, corpus: Corpus, settings: TrainingSettings, device: str = "cpu") -> None:
        self.corpus = corpus
        self.settings = settings
        self.device = device
        self.step = 0
        torch.manual_seed(settings.seed)
        self.model = GPT(settings.gpt_config(len(corpus.alphabet))).to(device)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=settings.weight_decay, fused=True
        )

    def advance(self) -> float:
        """Take one step, and return the loss of its batch."""
        settings, optimizer = self.settings, self._optimizer
        random = np.random.default_rng([settings.seed, self.step + 1])
        torch.manual_seed(random.integers(2**63))  # for dropout
        loss = self._batch_loss(self.corpus.training, random)
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(self.model.parameters(), settings.max_gradient_norm, foreach=True)
        optimizer.param_groups[0]["lr"] = settings.learning_rate_at(self.step)
        optimizer.step()
        self.step += 1
        return self._finite(loss)

    def validation_loss(self) -> float:
        """The windows are the same each time, so that luck doesn't pick the best checkpoint."""
        random = np.random.default_rng([self.settings.seed, 0])
        with evaluating(self.model):
            batches = range(self.settings.evaluation_batches)
            losses = [self._batch_loss(self.corpus.validation, random) for _ in batches]
        return self._finite(torch.stack(losses).mean())

    def state(self) -> dict[str, Tensor]:
        """The weights under their own names, and each one's averages under `NAME.AVERAGE`."""
        tensors: dict[str, Tensor] = self.model.state_dict()
        for name, parameter in self.model.named_parameters():
            averages = self._optimizer.state.get(parameter)  # none before the first step
            for kind in ADAMW_AVERAGES:
                tensors[f"{name}.{kind}"] = averages[kind] if averages else parameter * 0
        return tensors

    def restore(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Go back to what `state` returned at `step`."""
        self.step = step
        names = [name for name, _ in self.model.named_parameters()]
        self.model.load_state_dict({name: tensors[name] for name in names})
        averages = {
            index: {"step": step} | {kind: tensors[f"{name}.{kind}"] for kind in ADAMW_AVERAGES}
            for index, name in enumerate(names)
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": averages})

    def _batch_loss(self, ids: Ids, random: np.random.Generator) -> Tensor:
        context = self.settings.context
        starts = random.integers(len(ids) - context, size=(self.settings.batch_size, 1))
        windows = ids[starts + np.arange(context + 1)].astype(np.int64)
        batch = torch.from_numpy(windows).to(self.device)  # [B, T + 1]
        logits = self.model(batch[:, :-1])  # [B, T, V]
        return cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def _finite(self, loss: Tensor) -> float:
        if not math.isfinite(value := loss.item()):
            raise InkstreamError(
                f"training diverged: the loss is {value} at step {self.step}. "
                "Start again with a lower `learning_rate`"
            )
        return value
