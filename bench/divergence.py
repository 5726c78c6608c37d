"""The mean KL divergence of each precision and each GGUF file, on the same tokens.

Inkstream's is from float32. A file's is from the F16 file, by llama.cpp's own llama-perplexity.
That scores only the second half of its context, so the same is done for Inkstream.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from accuracy import log_probabilities, mean_divergence
from contenders import GGUF_BITS, THREADS, gguf_of
from inkstream_cli.benchmarking.prompter import Prompter
from results import DIVERGENCE, OURS, Reading, Results

TOKENS = 512
SCORED = slice(TOKENS // 2, TOKENS - 1)
CORPUS_CHARACTERS = 40 * TOKENS
"""llama-perplexity wants text for two contexts."""


def add_divergences(
    results: Results, stem: Path, classes: list[int], prompter: Prompter, corpus: str
) -> None:
    """A file's reading has the name of its kind, such as Q8_0."""

    def lacks(name: str, bits: int) -> bool:
        known = results.where(model=stem.name, bits=bits, name=name, figure=DIVERGENCE)
        return bits in classes and not known

    def record(name: str, bits: int, divergence: float) -> None:
        results.add(Reading(stem.name, bits, name, "", DIVERGENCE, 1, divergence))

    if precisions := [bits for bits in classes if lacks(OURS, bits)]:
        for bits, divergence in _of_precisions(stem, precisions, prompter.text[:TOKENS]):
            record(OURS, bits, divergence)
    kinds = [kind for kind, bits in GGUF_BITS.items() if kind != "F16" and lacks(kind, bits)]
    if kinds := [kind for kind in kinds if gguf_of(stem, kind).exists()]:
        for kind, divergence in _of_files(stem, kinds, corpus[:CORPUS_CHARACTERS]):
            record(kind, GGUF_BITS[kind], divergence)


def _of_precisions(stem: Path, classes: list[int], ids: list[int]) -> Iterator[tuple[int, float]]:
    exact = log_probabilities(stem, 32, ids)[SCORED]
    for bits in classes:
        yield bits, mean_divergence(exact, log_probabilities(stem, bits, ids)[SCORED])


def _of_files(stem: Path, kinds: list[str], corpus: str) -> Iterator[tuple[str, float]]:
    with TemporaryDirectory() as folder:
        text, logits = Path(folder, "text"), Path(folder, "logits")
        text.write_text(corpus, encoding="utf-8")

        def perplexity(kind: str, *flags: str | Path) -> str:
            program = stem.parent / "llama/bin/llama-perplexity"
            sizes = f"-t {THREADS} -c {TOKENS} -b {TOKENS} --chunks 1 --no-warmup".split()
            files = ("-m", gguf_of(stem, kind), "--kl-divergence-base", logits)
            command = (program, *sizes, *map(str, files), *flags)
            return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

        perplexity("F16", "-f", text)
        for kind in kinds:
            (mean,) = re.findall(r"Mean +KLD: +(\S+)", perplexity(kind, "--kl-divergence"))
            yield kind, float(mean)
