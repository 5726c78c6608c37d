"""Metrics, request ids and the request log."""

import json
import logging
import re

from prometheus_client.parser import text_string_to_metric_families

from inkstream_server.hosting import log_writer
from tests.support.http import raw_post, talking_to
from tests.support.models import END_OF_TEXT, tiny_model
from tests.support.serving import Gate, wait_until
from tests.support.speculation import eager_drafts

BODY = {"prompt": "a secret long enough to fill two pages", "max_new_tokens": 5, "ignore_eos": True}


def scrape(client):
    """Each sample by its name without the prefix, followed by its labels' values."""
    return {
        " ".join([sample.name.removeprefix("inkstream_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def test_counters_agree_with_the_answers_and_belong_to_one_app():
    ending = {"prompt": "a", "logit_bias": {END_OF_TEXT: 100}}
    scoring = {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0}
    with tiny_model() as model, talking_to(model) as client:
        usages = [client.post("/generate", json=b).json()["usage"] for b in (BODY, BODY, ending)]
        assert client.post("/v1/completions", json=scoring).is_success
        client.post("/generate", json={})
        samples = scrape(client)
        with tiny_model() as other, talking_to(other) as other_client:
            assert scrape(other_client)["generated_tokens_total"] == 0
    expected = {
        "generated_tokens_total": 11,
        "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages) + 3,
        "cached_tokens_total": 32,
        "requests_finished_total length": 3,
        "requests_finished_total eos": 1,
        "requests_finished_total error": 0,
        "first_token_seconds_count": 3,
        "inter_token_seconds_count": 8,
        "inter_token_seconds_bucket +Inf": 8,
        "batch_size_bucket 1.0": model.engine.stats().steps,
        "http_requests_total /generate 200": 3,
        "http_requests_total /generate 422": 1,
    }
    assert {name: samples[name] for name in expected} == expected


def test_drafts_are_counted():
    with eager_drafts(), tiny_model(device="cpu") as model, talking_to(model) as client:
        body = {"prompt": "a", "regex": "b{11}", "max_new_tokens": 20}
        assert client.post("/generate", json=body).json()["text"] == "b" * 11
        samples = scrape(client)
    assert samples["drafted_tokens_total"] == samples["accepted_drafts_total"] == 7 + 2
    assert min(samples["first_token_seconds_sum"], samples["inter_token_seconds_sum"]) > 0


def test_gauges_follow_the_queue_and_the_pages():
    def gauges():
        samples = scrape(client)
        return [
            samples[n] for n in ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        ]

    gate, body = Gate(), json.dumps(BODY).encode()
    with tiny_model(wrap=gate.around, max_batch=1) as model, talking_to(model) as client:
        gate.allow(0)
        with raw_post(client, body), raw_post(client, body), raw_post(client, body):
            wait_until(lambda: gauges() == [1, 2, 3 / model.engine.backend.pages])
        wait_until(lambda: scrape(client)["requests_finished_total cancelled"] == 3)
        gate.open()
        wait_until(lambda: gauges() == [0, 0, 0])


def test_each_request_has_an_id_and_one_line_with_nothing_private(caplog):
    caplog.set_level(logging.INFO, "inkstream_server.http.request_log")
    key = {"Authorization": "Bearer secret-key"}
    with tiny_model() as model, talking_to(model, api_keys=("secret-key",)) as client:
        responses = [
            client.post("/generate?secret", json=BODY, headers=key),
            client.post("/v1/completions", json=BODY | {"stream": True, "n": 2}, headers=key),
            client.post("/generate", json={"secret": 1}, headers=key),
            client.get("/metrics", headers={"Authorization": "Bearer secret-guess"}),
            client.get("/v1/models/secret", headers=key),
            client.get("/secret%0Astatus=200", headers=key),
        ]
    assert "secret" not in caplog.text
    lines = [
        dict(field.split("=") for field in text.split())
        for text in caplog.messages
        if "id=" in text
    ]
    assert [line["id"] for line in lines] == [each.headers["X-Request-Id"] for each in responses]
    assert len({line["id"] for line in lines}) == len(responses)
    assert [(line["route"], line["status"], line.get("completion_tokens")) for line in lines] == [
        ("/generate", "200", "5"),
        ("/v1/completions", "200", "10"),
        ("/generate", "422", None),
        ("/metrics", "401", None),
        ("/v1/models/{name}", "404", None),
        ("-", "404", None),
    ]


def test_a_proxy_may_name_the_request_in_plain_characters():
    with tiny_model() as model, talking_to(model) as client:
        kept, *replaced = (
            client.get("/health", headers={"X-Request-Id": name}).headers["X-Request-Id"]
            for name in ("Edge-7.a_b", "a status=500", "a" * 65, b"\xff")
        )
    assert kept == "Edge-7.a_b"
    assert all(re.fullmatch("[0-9a-f]{16}", name) for name in replaced)


def test_lines_that_cannot_wait_are_dropped_and_counted(capfd, monkeypatch):
    with log_writer.logging_in_background():
        with monkeypatch.context() as patch:
            patch.setattr(log_writer, "MAX_WAITING_LINES", 0)
            logging.warning("lost")
        logging.warning("kept")
    assert re.fullmatch(r"1 lines were dropped.*\nkept\n", capfd.readouterr().err)
