import json
import re
from datetime import date
from typing import Literal

import jsonschema
import numpy as np
import pytest
import torch
from pydantic import BaseModel, Field, ValidationError
from tokenizers import AddedToken

from inkstream import GPT, GenerateOptions, generate
from inkstream.errors import RequestError
from inkstream.sampling.grammar import Grammar, Schema, literal
from inkstream.text.characters import character_tokenizer
from inkstream.text.tokenizer import Tokenizer
from tests.support.constraints import can_write, compiled
from tests.support.models import TINY, VOCABULARY, byte_tokenizer, tiny_model


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat", "dog", "猫"]
    age: int = Field(ge=0, le=30)


class Owner(BaseModel, extra="forbid"):
    name: str = Field(max_length=8)
    born: date
    code: str = Field(pattern="^[A-Z]{2}-[0-9]{2}$")
    pets: list[Pet] = Field(max_length=2)
    favourite: Pet | None


SCHEMAS = [
    Pet.model_json_schema(),
    Owner.model_json_schema(),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 5},
    {"enum": ['a "quote"', "line\nbreak", "🙂", None, 3]},
    {"type": "integer", "minimum": -40, "maximum": 1200, "multipleOf": 7},
    {"type": "string", "format": "uuid"},
    {"anyOf": [{"type": "null"}, {"type": "string", "minLength": 2, "maxLength": 6}]},
    {"type": "array", "prefixItems": [{"const": 1}, {"enum": ["x", "y"]}], "items": False},
]


@pytest.fixture(scope="module")
def model(any_backend):
    with tiny_model(**any_backend) as model:
        yield model


def test_200_sampled_generations_all_validate(gpt2):
    prompt = gpt2.tokenizer.encode("As JSON: ")
    futures = [
        (schema, gpt2.engine.submit(prompt, options))
        for schema in SCHEMAS
        for seed in range(25)
        for options in [GenerateOptions(json_schema=schema, max_new_tokens=200, seed=seed)]
    ]
    for schema, future in futures:
        completion = future.result()
        assert completion.finish_reason != "length"
        jsonschema.validate(json.loads(completion.text), schema)


@pytest.mark.parametrize("regex", [r"\d{3}/\d\d", "^(yes|no)$", "[é猫🙂]{4}\n", r"a\\", ""])
def test_the_whole_text_matches_the_regex(model, regex):
    for seed in range(5):
        completion = model.generate("x", regex=regex, seed=seed, max_new_tokens=20, top_k=3)
        assert re.fullmatch(regex, completion.text, re.ASCII)
        assert completion.finish_reason in ("stop", "eos")


def test_it_ends_with_the_token_that_completes_it(model):
    completion = model.generate("x", regex="abc", max_new_tokens=3)
    assert (completion.text, completion.finish_reason) == ("abc", "stop")


def test_completion_releases_what_could_have_begun_a_stop_string(model):
    assert model.generate("x", regex="abc", stop="cd").text == "abc"
    assert model.generate("x", json_schema={"const": {"a": 1}}, stop="}\n").text == '{"a": 1}'


def test_an_open_ended_regex_ends_on_end_of_text_unless_that_is_ignored(model):
    eager = {"regex": "a+", "logit_bias": {model.tokenizer.end_tokens[0]: 100}, "max_new_tokens": 4}
    assert model.generate("x", **eager).text == "a"
    assert model.generate("x", **eager, ignore_eos=True).text == "aaaa"


def test_a_model_with_no_end_token_can_be_constrained():
    with tiny_model() as donor:
        donor.engine.tokenizer = Tokenizer(byte_tokenizer(), VOCABULARY)
        assert donor.generate([5], regex="ab+", max_new_tokens=4).text == "abbb"


def test_bans_apply_within_the_grammar(model):
    text = model.generate("x", regex="[abc]{3}", no_repeat_ngram_size=1).text
    assert sorted(text) == ["a", "b", "c"]
    with pytest.raises(RequestError, match="leaves no token"):
        model.generate("x", regex="aa", no_repeat_ngram_size=1)


@pytest.mark.parametrize(
    ("param", "value", "cause"),
    [
        ("regex", "(", "unclosed group"),
        ("regex", "a(?=b)", "look-ahead"),
        ("regex", "a\\", "lone backslash"),
        ("json_schema", {"type": "colour"}, "colour"),
        ("json_schema", {"not": {}}, "not"),
        ("json_schema", {"not": {}, "x-guidance": {"lenient": True}}, "not"),
        ("json_schema", {"$ref": "#/missing"}, "missing"),
        ("json_schema", {"$ref": "#"}, "leads back to itself"),
        ("json_schema", {"items": {"$ref": "#"}, "minItems": 1}, "contain itself"),
        ("json_schema", {"pattern": r"(a)\1"}, "pattern .* is not supported"),
        ("json_schema", {"const": "\ud800"}, "not plain JSON"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"const": float("nan")}, "not plain JSON"),
        ("json_schema", {"const": "x" * 200_000}, "limit of 131072"),
    ],
)
def test_a_bad_constraint_is_refused_on_submission(gpt2, param, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        gpt2.engine.submit([0], GenerateOptions(**{param: value}))
    assert refusal.value.param == param


def test_only_one_constraint_may_be_given():
    with pytest.raises(ValidationError, match="cannot be used together"):
        GenerateOptions(regex="a", json_schema={})


def test_the_plain_loop_refuses_constraints():
    with pytest.raises(RequestError, match="regex needs a model with a tokenizer"):
        generate(GPT(TINY), torch.zeros(1, 1, dtype=torch.int64), GenerateOptions(regex="a"))


@pytest.mark.parametrize("special", [True, False])
def test_a_grammar_joins_markers_and_schemas_and_checks_the_finished_text(special):
    raw = byte_tokenizer()
    raw.add_tokens([AddedToken("<call>", special=special)])
    tokenizer = Tokenizer(raw, raw.get_vocab_size())
    marker, checked = raw.token_to_id("<call>"), []
    lark = f"""start: {literal("é:<call>", tokenizer)} value {literal("<call>", tokenizer)}
    value: {Schema({"type": "boolean"}, "tools").rule}"""
    matcher = Grammar(lark, tokenizer, "tools", check=checked.append).start()
    assert not matcher.accept_bytes("é;".encode())
    assert matcher.accept_bytes("é:".encode())
    allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
    assert np.flatnonzero(allowed).tolist() == [marker]
    for token in tokenizer.encode("<call>true<call>"):
        matcher.accept(token)
    assert matcher.complete
    assert checked == ["é:<call>true<call>"]


@pytest.mark.parametrize("regex", ["z", "az"])
def test_a_character_that_the_model_lacks_is_not_blamed_on_ambiguity(regex):
    tokenizer = Tokenizer(character_tokenizer("ab"), 2)
    with pytest.raises(RequestError, match="no token of this model can continue it"):
        can_write(compiled(tokenizer, regex=regex), "aa", tokenizer)
