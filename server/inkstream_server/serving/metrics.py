"""Prometheus metrics. The engine counts for itself, and is read only when someone scrapes."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from inkstream.engine.engine import Engine
from inkstream.engine.meter import Histogram

MEDIA_TYPE = "text/plain; version=0.0.4"


class Metrics(Collector):
    """Has a registry of its own, so that a process can hold several apps.

    With several engines, each one's samples have its name as the label `model`.
    """

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines
        self._labelled = len(engines) > 1
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._responses = Counter(
            "inkstream_http_requests",
            "HTTP requests that have ended.",
            ["route", "status", "model"] if self._labelled else ["route", "status"],
            registry=self._registry,
        )

    def count_response(self, route: str, status: int, model: str) -> None:
        self._responses.labels(route, status, *([model] if self._labelled else [])).inc()

    def response(self) -> PlainTextResponse:
        return PlainTextResponse(generate_latest(self._registry), media_type=MEDIA_TYPE)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, engine in self._engines.items():
            label = {"model": name} if self._labelled else {}
            for family in _families_of(engine):
                samples = [each._replace(labels=each.labels | label) for each in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        yield from families.values()


def _families_of(engine: Engine) -> Iterator[Metric]:
    stats, meter = engine.stats(), engine.meter
    usage = stats.pages_used / stats.pages
    for name, meaning, value in [
        ("requests_running", "Sequences in the batch.", stats.running),
        ("requests_waiting", "Sequences in the queue.", stats.waiting),
        ("kv_cache_usage_ratio", "The share of KV pages that sequences hold.", usage),
    ]:
        yield GaugeMetricFamily(f"inkstream_{name}", meaning, value)
    for name, meaning, value in [
        ("generated_tokens", "Tokens sampled.", meter.generated_tokens),
        ("prompt_tokens", "Prompt tokens of sequences that have run.", meter.prompt_tokens),
        ("cached_tokens", "Prompt tokens found in the prefix cache.", meter.cached_tokens),
        ("drafted_tokens", "Drafts that a step has verified.", meter.drafted_tokens),
        ("accepted_drafts", "Drafts that were right.", meter.accepted_drafts),
    ]:
        yield CounterMetricFamily(f"inkstream_{name}", meaning, value)
    finished = CounterMetricFamily(
        "inkstream_requests_finished", "Sequences that have ended.", labels=["reason"]
    )
    for reason, count in meter.endings.items():
        finished.add_metric([reason], count)
    yield finished
    yield _family("first_token_seconds", "From admission to a first token.", meter.first_token)
    yield _family("inter_token_seconds", "From one token to the next.", meter.between_tokens)
    yield _family("batch_size", "Sequences in each step.", meter.batch)


def _family(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"inkstream_{name}", meaning, buckets, histogram.sum)
