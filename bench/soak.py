"""A soak test: well and badly behaved clients against one server with a small KV cache.

It starts `inkstream serve` on loopback, takes each seeded answer alone, and then lets the clients
loose. It exits with 1 if any check fails. Repeat --model for several, which may also embed.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from statistics import mean
from tempfile import NamedTemporaryFile
from typing import Annotated, Any

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from inkstream_server.settings import CLIENT_TIMEOUT_SECONDS, MAX_BODY_BYTES

Json = dict[str, Any]

HANG_SECONDS = 240
SAMPLE_SECONDS = 2
FLAT_MEMORY = 1.02
"""The most that the last quarter's mean may be of the second quarter's."""
OPENINGS = ["", "The river ran past the mill, and the miller kept its accounts. " * 8]
SUBJECTS = ["Once upon a time", "def main():", "Die Katze \N{CAT}", "In 1905, a clerk in Bern"]
OPTIONS: list[Json] = [
    {"temperature": 0, "max_new_tokens": 8},
    {"temperature": 0.8, "top_k": 40, "max_new_tokens": 48},
    {"top_p": 0.9, "repetition_penalty": 1.2, "stop": ["."], "max_new_tokens": 24},
    {"regex": "( [a-z]{2,8}){3}", "max_new_tokens": 24},
]
CASES = [
    {"prompt": opening + subject, "seed": seed, "logprobs": 1, **options}
    for opening in OPENINGS
    for seed, subject in enumerate(SUBJECTS)
    for options in OPTIONS
]
EMBEDDING_CASES: list[Json] = [
    {"input": [opening + subject for subject in SUBJECTS[:count]], "encoding_format": "base64"}
    for opening in OPENINGS
    for count in (1, len(SUBJECTS))
]
INVALID = [
    b'{"prompt": ',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "max_tokens": 1}',
    b'{"prompt": "a", "max_new_tokens": 1000000}',
    b'{"prompt": "a", "regex": "("}',
    b"[" * 100_000,
    b" " * (MAX_BODY_BYTES + 1),
]


class Soak:
    """Each behaviour is one request, and raises if the server does not treat it as promised."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        self.random = random.Random(0)
        self.generations: list[tuple[Json, Json]] = []
        self.embeddings: list[tuple[Json, Json]] = []
        self.outcomes: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()

    async def take_solo_answers(self) -> None:
        for model in (await self.http.get("/info")).json()["models"]:
            named = {"model": model["name"]}
            if "embed" in model["tasks"]:
                path, cases, solo = "/v1/embeddings", EMBEDDING_CASES, self.embeddings
            else:
                path, cases, solo = "/generate", CASES, self.generations
            solo += [(case | named, await self.post(path, case | named)) for case in cases]

    async def client(self, until: float) -> None:
        behaviours = {
            self.whole: 20,
            self.streamed: 20,
            self.openai: 10,
            self.slow: 10,
            self.invalid: 15,
            self.disconnecting: 20,
            self.stalled: 3,
            self.not_reading: 2,
            self.embedded: 20 if self.embeddings else 0,
        }
        while time.monotonic() < until:
            (behaviour,) = self.random.choices(list(behaviours), list(behaviours.values()))
            cases = self.embeddings if behaviour == self.embedded else self.generations
            try:
                await asyncio.wait_for(behaviour(*self.random.choice(cases)), HANG_SECONDS)
                self.outcomes[behaviour.__name__] += 1
            except Exception as error:
                if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 429:
                    self.outcomes["queue_full"] += 1
                    await asyncio.sleep(float(error.response.headers["Retry-After"]))
                else:
                    self.failures[f"{behaviour.__name__}: {error!r}"[:200]] += 1

    async def post(self, path: str, body: Json) -> Any:
        return (await self.http.post(path, json=body)).raise_for_status().json()

    async def whole(self, case: Json, solo: Json) -> None:
        assert (await self.post("/generate", case))["tokens"] == solo["tokens"], "it differs"

    async def openai(self, case: Json, solo: Json) -> None:
        (choice,) = (await self.post("/v1/completions", case))["choices"]
        expected = solo["text"], [token["logprob"] for token in solo["tokens"]]
        assert (choice["text"], choice["logprobs"]["token_logprobs"]) == expected, "it differs"

    async def embedded(self, case: Json, solo: Json) -> None:
        assert await self.post("/v1/embeddings", case) == solo, "it differs"

    async def streamed(self, case: Json, solo: Json, pause: float = 0) -> None:
        events = []
        async with self.http.stream("POST", "/generate", json=case | {"stream": True}) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: "):
                    events.append(json.loads(line.removeprefix("data: ")))
                    await asyncio.sleep(pause)
        assert (events[:-1], events[-1]["text"]) == (solo["tokens"], solo["text"]), "it differs"

    async def slow(self, case: Json, solo: Json) -> None:
        await self.streamed(case, solo, pause=0.25)

    async def invalid(self, case: Json, solo: Json) -> None:
        response = await self.http.post("/generate", content=self.random.choice(INVALID))
        assert response.is_error, "it was accepted"
        if response.status_code not in (413, 422):
            response.raise_for_status()

    async def disconnecting(self, case: Json, solo: Json) -> None:
        """Leaves after a random time, often while queued, or else as the first token comes."""
        body = case | {"stream": self.random.random() < 0.7}
        reader, writer = await self.send(json.dumps(body).encode())
        with closing(writer), suppress(TimeoutError):
            patience = self.random.choice([0, 1, HANG_SECONDS / 2])
            await asyncio.wait_for(reader.readuntil(b'{"'), patience)

    async def stalled(self, case: Json, solo: Json) -> None:
        """Never finishes its headers or its body, and must be dropped."""
        reader, writer = await self.send(b"{" * 40, unsent=self.random.choice([10, 50]))
        with closing(writer):
            await reader.read()

    async def not_reading(self, case: Json, solo: Json) -> None:
        body = case | {"stream": True, "logprobs": 20}
        _, writer = await self.send(json.dumps(body).encode())
        assert isinstance(writer.transport, asyncio.ReadTransport)
        with closing(writer):
            writer.transport.pause_reading()
            await asyncio.sleep(CLIENT_TIMEOUT_SECONDS + 5)

    async def send(
        self, body: bytes, unsent: int = 0
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        url = self.http.base_url
        reader, writer = await asyncio.open_connection(url.host, url.port)
        request = b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        writer.write(request[: len(request) - unsent])
        return reader, writer

    async def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples whose labels begin as given."""
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name.removeprefix("inkstream_") == name
            and all(sample.labels[label].startswith(start) for label, start in labels.items())
        )


async def run(url: str, clients: int, seconds: float) -> dict[str, bool]:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=url, limits=limits, timeout=HANG_SECONDS, trust_env=False
    ) as http:
        soak, megabytes = Soak(http), []
        await soak.take_solo_answers()
        until = time.monotonic() + seconds
        crowd = asyncio.gather(*(soak.client(until) for _ in range(clients)))
        while time.monotonic() < until:
            megabytes.append(await soak.metric("process_resident_memory_bytes") / 2**20)
            await http.get("/health")  # a 503 is counted with all the others
            await asyncio.sleep(SAMPLE_SECONDS)
        await crowd
        await asyncio.sleep(SAMPLE_SECONDS)  # for the last disconnects to arrive

        quarter = len(megabytes) // 4
        quarters = [mean(megabytes[at * quarter : (at + 1) * quarter]) for at in range(4)]
        print("requests:", dict(soak.outcomes.most_common()), "failures:", dict(soak.failures))
        print("resident MB, by quarter:", *(f"{each:.0f}" for each in quarters))
        for name in ("generated_tokens", "prompt_tokens", "cached_tokens"):
            print(f"{name}: {await soak.metric(f'{name}_total'):.0f}")
        cancelled = await soak.metric("requests_finished_total", reason="cancelled")
        print(f"cancelled sequences: {cancelled:.0f}")
        left = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        return {
            "no 5xx": not await soak.metric("http_requests_total", status="5"),
            "no hang, and every answer equal to its solo answer": not soak.failures,
            "flat memory": quarters[3] <= FLAT_MEMORY * quarters[1],
            "every page free or cached": not any([await soak.metric(name) for name in left]),
        }


def main(
    model: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    minutes: float = 10,
    clients: int = 200,
    kv_cache_mb: Annotated[int, typer.Option(help="For each model.")] = 24,
    threads: int = 1,
) -> None:
    models = model or ["distilbert/distilgpt2"]
    command = [sys.executable, "-m", "inkstream_cli", "serve", *models, "--host=127.0.0.1"]
    command += ["--port=0", "--max-queue=96", f"--kv-cache-mb={kv_cache_mb * len(models)}"]
    command += [f"--threads={threads}"]
    with NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as server:
        log = Path(file.name)
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            checks = asyncio.run(run(url[0], clients, 60 * minutes))
        finally:
            server.terminate()
        checks["exit status 0"] = server.wait() == 0
        private = ["Traceback", *SUBJECTS]
        checks["no traceback or prompt in the log"] = not any(map(log.read_text().count, private))
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    typer.run(main)
