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
from inkstream.checkpoints.checkpoint import Checkpoint, read_checkpoint
from inkstream.sampling.draw import Draw
from inkstream.settings import Precision
from inkstream_cli.benchmarking.workloads import read_corpus

TOKENS = 1024


def log_probabilities(checkpoint: Checkpoint, precision: Precision, ids: list[int]) -> Tensor:
    backend = create_backend(checkpoint.spec, checkpoint.weights, device="cpu", precision=precision)
    pages, chunk, rows = list(range(pages_for(len(ids)))), backend.capacity.chunk_tokens, []
    state = range(len(pages), len(pages) + backend.capacity.state_pages)
    with closing(backend):
        for start in range(0, len(ids), chunk):
            span = Span(ids[start : start + chunk], start, pages, state)
            count = len(span.tokens)
            backend.launch(Step([span], list(range(count)), [Draw(vocabulary=1)] * count))()
            rows.append(backend.logits().double().log_softmax(-1))
    return torch.cat(rows)


def report_accuracy(checkpoint: Checkpoint, text: list[int]) -> None:
    ids = text[: min(TOKENS, checkpoint.spec.context)]
    exact = log_probabilities(checkpoint, 32, ids)
    precisions: tuple[Precision, ...] = (16, 8)
    for precision in precisions:
        tuned = log_probabilities(checkpoint, precision, ids)
        divergence = (exact.exp() * (exact - tuned)).sum(-1).mean()
        agreement = (exact.argmax(-1) == tuned.argmax(-1)).double().mean()
        print(f"precision {precision}: mean KL {divergence:.1e}, top-1 agreement {agreement:.1%}")


def main(model: str, text: Path | None = None) -> None:
    checkpoint = read_checkpoint(model)
    report_accuracy(checkpoint, checkpoint.tokenizer.encode(read_corpus(text)))


if __name__ == "__main__":
    typer.run(main)
