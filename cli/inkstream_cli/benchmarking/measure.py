"""Runs a workload against a server, and works out its figures afterwards."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from inkstream.errors import InkstreamError
from inkstream_cli.benchmarking.connection import Reply, post
from inkstream_cli.benchmarking.workloads import SAMPLING, Workload

Api = Literal["openai", "generate"]


@dataclass(frozen=True)
class Target:
    url: str
    api: Api
    model: str
    api_key: str | None = None

    async def complete(self, prompt: list[int], new_tokens: int) -> Reply:
        payload = {"prompt": prompt, "stream": True, **SAMPLING}
        if self.api == "generate":
            path, payload["max_new_tokens"] = "/generate", new_tokens
        else:
            path, payload["max_tokens"] = "/v1/completions", new_tokens
            payload |= {"model": self.model, "stream_options": {"include_usage": True}}
            payload |= {"top_p": 1.0, "min_p": 0.0}  # llama-server has other defaults
        reply = await post(self.url.rstrip("/").removesuffix("/v1") + path, payload, self.api_key)
        if reply.status != 200:
            words = b"".join(chunk for _, chunk in reply.chunks).decode(errors="replace")
            raise InkstreamError(f"{path} answered {reply.status}: {words[:300]!r}")
        return reply


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    """Generated tokens over the whole wall time, prefill included."""
    first_token_ms: float
    first_token_p99_ms: float
    between_tokens_ms: float
    between_tokens_p99_ms: float
    longest_pause_ms: float


async def measure(target: Target, workload: Workload, text: list[int]) -> Figures:
    """On fresh cuts from `text`."""
    return await measure_prompts(target, workload, workload.prompts(text))


async def measure_prompts(target: Target, workload: Workload, prompts: list[list[int]]) -> Figures:
    unsent, replies = iter(prompts), []

    async def client() -> None:
        for prompt in unsent:
            replies.append(await target.complete(prompt, workload.new_tokens))

    await asyncio.gather(*(client() for _ in range(workload.clients)))
    streams = [_token_times(reply, workload.new_tokens) for reply in replies]
    seconds = max(times[-1] for times in streams) - min(reply.sent_at for reply in replies)
    waits = [times[0] - reply.sent_at for reply, times in zip(replies, streams, strict=True)]
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times)] or [0]
    return Figures(
        len(prompts) * workload.new_tokens / seconds,
        *(1000 * np.percentile(waits, [50, 99])).tolist(),
        *(1000 * np.percentile(gaps, [50, 99, 100])).tolist(),
    )


def _token_times(reply: Reply, expected: int) -> list[float]:
    """When each token's event came. The server's own count must be the one that was asked for."""
    times, generated = [], None
    for arrival, data in _events(reply):
        if data.get("usage"):
            generated = data["usage"]["completion_tokens"]
        if "choices" in data:  # a closing chunk has no text, and stands for no token
            times += [
                arrival for each in data["choices"] if each["text"] or not each["finish_reason"]
            ]
        elif "id" in data:
            times.append(arrival)
    if generated != expected or not times:
        raise InkstreamError(
            f"a stream reported {generated} tokens instead of {expected}. "
            "The server must honour ignore_eos and report usage"
        )
    return times


def _events(reply: Reply) -> Iterator[tuple[float, dict[str, Any]]]:
    unfinished = b""
    for arrival, chunk in reply.chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield arrival, json.loads(data)
