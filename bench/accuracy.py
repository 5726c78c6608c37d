"""How far each tuned precision's predictions are from those of float32.

python bench/accuracy.py MODEL [--text FILE]
"""

from contextlib import closing
from pathlib import Path

import torch
import typer
from torch import Tensor

from inkstream.backends.choice import create_backend
from inkstream.backends.interface import Span, Step, pages_for
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.loading.model import open_model
from inkstream.sampling.draw import Draw
from inkstream.settings import LoadSettings
from inkstream_cli.benchmarking.workloads import read_corpus

TOKENS = 1024


def log_probabilities(name: str | Path, precision: int, ids: list[int]) -> Tensor:
    """With the very weights that a server would load, from the same cache."""
    asked = LoadSettings.checked(device="cpu", precision=precision)
    model, _ = open_model(name, asked, packed=precision != 32)
    backend = create_backend(model.spec, model.weights, model.parameters, **dict(asked))
    pages, chunk, rows = list(range(pages_for(len(ids)))), backend.capacity.chunk_tokens, []
    state = range(len(pages), len(pages) + backend.capacity.state_pages)
    with closing(backend):
        for start in range(0, len(ids), chunk):
            span = Span(ids[start : start + chunk], start, pages, state)
            count = len(span.tokens)
            backend.launch(Step([span], list(range(count)), [Draw(vocabulary=1)] * count))()
            rows.append(backend.logits().double().log_softmax(-1))
    return torch.cat(rows)


def mean_divergence(exact: Tensor, tuned: Tensor) -> float:
    return (exact.exp() * (exact - tuned)).sum(-1).mean().item()


def main(model: str, text: Path | None = None) -> None:
    checkpoint = read_checkpoint(model)
    ids = checkpoint.tokenizer.encode(read_corpus(text))[: min(TOKENS, checkpoint.spec.context)]
    exact = log_probabilities(model, 32, ids)
    for precision in (16, 8, 4):
        tuned = log_probabilities(model, precision, ids)
        divergence = mean_divergence(exact, tuned)
        agreement = (exact.argmax(-1) == tuned.argmax(-1)).double().mean()
        print(f"precision {precision}: mean KL {divergence:.1e}, top-1 agreement {agreement:.1%}")


if __name__ == "__main__":
    typer.run(main)
