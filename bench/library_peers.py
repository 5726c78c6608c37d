"""Times a peer that is a library rather than a server. It runs in the peers' own environment.

    python library_peers.py PEER FOLDER [SETTING]

It prints a line once it has loaded. Then each line of input is a job, and each line of output its
tokens/s and first-token time.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

THREADS = len(os.sched_getaffinity(0))


class Job(NamedTuple):
    prompts: list[list[int]]
    clients: int
    new_tokens: int
    shared_tokens: int
    temperature: float
    top_k: int

    def waves(self) -> Iterator[list[list[int]]]:
        """Requests of one length start and end together, so static batches lose nothing."""
        for first in range(0, len(self.prompts), self.clients):
            yield self.prompts[first : first + self.clients]


Generate = Callable[[Job, list[list[int]], Callable[[], None]], int]
"""Runs one wave, calls back as tokens come, and returns their number."""


def openvino(folder: str) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 1024
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")

    def generate(job: Job, prompts: list[list[int]], on_token: Callable[[], None]) -> int:
        config = genai.GenerationConfig(
            max_new_tokens=job.new_tokens,
            ignore_eos=True,
            do_sample=True,
            temperature=job.temperature,
            top_k=job.top_k,
        )
        handles, tokens = [], 0
        for number, prompt in enumerate(prompts):
            handles.append(pipeline.add_request(number, ov.Tensor(np.array([prompt])), config))
            if number == 0 and job.shared_tokens:
                pipeline.step()  # so that the others find the shared beginning in the cache
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for handle in handles:
                while handle.can_read():
                    if new := sum(len(each.generated_ids) for each in handle.read().values()):
                        tokens += new
                        on_token()
        return tokens

    return generate


def ctranslate2(folder: str, compute_type: str) -> Generate:
    import ctranslate2 as ct2

    generator = ct2.Generator(folder, compute_type=compute_type, intra_threads=THREADS)
    vocabulary = json.loads(Path(folder, "vocabulary.json").read_bytes())

    def generate(job: Job, prompts: list[list[int]], on_token: Callable[[], None]) -> int:
        spelt = [[vocabulary[token] for token in prompt] for prompt in prompts]
        results = generator.generate_batch(
            [prompt[job.shared_tokens :] for prompt in spelt],
            static_prompt=spelt[0][: job.shared_tokens] or None,
            include_prompt_in_result=False,
            min_length=job.new_tokens,
            max_length=job.new_tokens,
            sampling_temperature=job.temperature,
            sampling_topk=job.top_k,
            callback=lambda _: on_token(),
        )
        return sum(len(result.sequences_ids[0]) for result in results)

    return generate


def transformers(folder: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def generate(job: Job, prompts: list[list[int]], on_token: Callable[[], None]) -> int:
        def on_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            on_token()
            return logits

        ids = torch.tensor(prompts)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=job.new_tokens,
            max_new_tokens=job.new_tokens,
            do_sample=True,
            temperature=job.temperature,
            top_k=job.top_k,
            logits_processor=[on_logits],
            pad_token_id=0,
        )
        return int(output.numel() - ids.numel())

    return generate


def time_wave(generate: Generate, job: Job, prompts: list[list[int]]) -> tuple[float, float]:
    """The seconds until the first token, and until the last."""
    times, began = [], time.perf_counter()
    tokens = generate(job, prompts, lambda: times.append(time.perf_counter() - began))
    assert tokens == len(prompts) * job.new_tokens, f"the peer made {tokens} tokens"
    return times[0], time.perf_counter() - began


def main(peer: str, *settings: str) -> None:
    peers: dict[str, Callable[..., Generate]] = {
        each.__name__: each for each in (openvino, ctranslate2, transformers)
    }
    generate = peers[peer](*settings)
    print("ready", flush=True)
    for line in sys.stdin:
        job = Job(**json.loads(line))
        firsts, lasts = zip(*(time_wave(generate, job, wave) for wave in job.waves()), strict=True)
        rate = len(job.prompts) * job.new_tokens / sum(lasts)
        print(json.dumps([rate, 1000 * median(firsts)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
