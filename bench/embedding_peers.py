"""Embeds texts with a peer that is a library, in a process of its own and with no HTTP.

    python embedding_peers.py PEER MODEL [TOKENIZER]

Each line of input is some calls and a batch size. Each line of output is their times and vectors.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]


def sentence_transformers(model: str) -> Embed:
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(model, device="cpu").encode
    return lambda texts, batch_size: encode(texts, batch_size=batch_size)


def onnxruntime(model: str, tokenizer_file: str) -> Embed:
    """With mean pooling. Texts are sorted by their tokens, so that batches need little padding."""
    import onnxruntime as ort
    from tokenizers import Tokenizer

    options = ort.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str], batch_size: int) -> Any:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda index: -len(encoded[index]))
        vectors: dict[int, Any] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            ids, mask, types = np.zeros((3, len(batch), len(encoded[batch[0]])), np.int64)
            for row, index in enumerate(batch):
                ids[row, : len(encoded[index])] = encoded[index]
                mask[row, : len(encoded[index])] = 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            sums = np.einsum("btc,bt->bc", session.run(None, inputs)[0], mask.astype(np.float32))
            vectors |= dict(zip(batch, sums / np.linalg.norm(sums, axis=1)[:, None], strict=True))
        return np.stack([vectors[index] for index in range(len(texts))])

    return embed


def main(peer: str, *files: str) -> None:
    peers: dict[str, Callable[..., Embed]] = {
        each.__name__: each for each in (sentence_transformers, onnxruntime)
    }
    embed = peers[peer](*files)
    for line in sys.stdin:
        calls, batch_size = json.loads(line)
        seconds, vectors = [], []
        for texts in calls:
            began = time.perf_counter()
            vectors.append(embed(texts, batch_size))
            seconds.append(time.perf_counter() - began)
        print(json.dumps([seconds, np.concatenate(vectors).tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
