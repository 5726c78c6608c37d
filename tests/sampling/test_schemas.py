import json
import random
import socket
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from inkstream.errors import RequestError
from inkstream.sampling.grammar import Schema
from tests.support.constraints import BYTES, can_write, compiled, random_answer


class Person(BaseModel):
    name: str
    age: int


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    lives: bool


class Tree(BaseModel):
    label: str | None = None
    children: list["Tree"] = Field(default=[], max_length=2)


def of(annotation):
    return TypeAdapter(annotation).json_schema()


def fields(**types):
    return {"properties": {name: {"type": kind} for name, kind in types.items()}}


PYDANTIC = [
    *(Person, Tree, Path, datetime, date, time, UUID, float, int | None),
    *(set[str], set[int], set[Literal["a", "b", "c"]], tuple[int, str], tuple[bool, ...]),
    *(dict[Literal["a", "b"], int], dict[str, Person], dict[UUID, bool]),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[float, Field(gt=0, lt=1)],
    dict[Annotated[str, Field(pattern="^k[0-9]$")], int],
]


@pytest.mark.parametrize("annotation", PYDANTIC, ids=lambda annotation: str(annotation)[:40])
def test_pydantic_reads_what_its_schemas_give(annotation):
    adapter = TypeAdapter(annotation)
    grammar = compiled(json_schema=adapter.json_schema())
    for seed in range(15):
        adapter.validate_json(random_answer(grammar, seed))


DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
EITHER = [{"required": ["a"]}, {"required": ["b"]}]
AB = fields(a="null", b="null")

# Each schema, with answers that it must allow and answers that it must not.
CASES = [
    (of(Person), ['{"name": "Frank", "age": 72}'], ['{"name": "F", "age": 7, "sex": "m"}']),
    ({"type": "object"}, ["{}", '{"a": [1.5, {"b": null}], "c\\n": "d"}'], ["[]"]),
    (of(dict[str, Any]), ['{"a": 1, "b": "c"}'], [f'{{"a": {"1" * 40}}}']),
    ({**AB, "additionalProperties": True}, ['{"a": null, "c": 1}'], ['{"a": 1}']),
    ({"allOf": [fields(a="null"), fields(b="null")]}, ['{"a": null, "b": null}'], ['{"c": 1}']),
    ({"properties": {}, "required": ["a"]}, ['{"a": 1}'], ["{}"]),
    (of(int), [str(2**127), "-7", "0"], ["1" * 40, "-0", "1.5"]),
    (of(float), ["0.30000000000000004", "6.02e23", "-1E-07", "3"], ["0." + "3" * 21, "9e308"]),
    ({"type": "number", "minimum": 0}, ["0", "6.02e+23", "1e-9"], ["-1", "1." + "0" * 21]),
    ({"exclusiveMaximum": 1, "minimum": -0.25}, ["0.999", "-0.25"], ["0." + "9" * 18, "-0.251"]),
    ({**DRAFT4, "minimum": 1, "exclusiveMinimum": True}, ["1.01"], ["1"]),
    ({"multipleOf": 0.25}, ["19.75", "3"], ["0.3", "0." + "0" * 30]),
    ({"const": 2**63 + 1}, [str(2**63 + 1)], [str(2**63)]),
    ({"enum": [[1, 2], {"a": "\x7f"}, 1, 12]}, ["[1, 2]", "12", '{"a": "\x7f"}'], ["[1]"]),
    (of(set[str]), ['["a", "ab", "b"]', "[]"], ['["a", "b", "a"]', '["", ""]']),
    (of(set[int]), ["[1, 10, 2]"], ["[1, 1]", "[1, 1, 2]"]),
    (of(tuple[set[int], list[int]]), ["[[1, 2], [1, 1]]"], ["[[2, 2], []]"]),
    (of(set[Literal["a", "b"]]) | {"minItems": 1}, ['["b", "a"]'], ['["a", "a"]', "[]"]),
    (of(date), ['"2024-02-29"', '"2000-02-29"', '"1999-12-31"'], ['"2023-02-29"', '"1900-02-29"']),
    ({"type": "string", "format": "colour"}, ['"anything"'], ["1"]),
    ({"pattern": "^(?!ab)[a-c]{2}$"}, ['"ac"'], ['"ab"', '"acc"']),
    (of(Decimal), ["19.99", '"19.99"'], ["null"]),
    ({"pattern": r"^(?!^[-.]*$)-?(\d|(?=.{1,3}$)\d*\.\d*)$"}, ['"1"', '"-1.5"'], ['"."', '"1.25"']),
    ({"pattern": "^a|b$"}, ['"ax"', '"xb"'], ['"xa"', '"bx"']),
    ({"pattern": r"^[\w.[-]{]\/$"}, ['"a{]/"'], ['"a"']),
    ({"type": "string", "not": {"enum": ["no"]}}, ['"not"'], ['"no"']),
    ({"not": {"type": ["object", "array", "string", "number"]}}, ["null", "true"], ["1"]),
    ({**AB, "oneOf": EITHER}, ['{"a": null}', '{"b": null}'], ['{"a": null, "b": null}', "{}"]),
    ({**AB, "dependentRequired": {"a": ["b"]}}, ['{"b": null}', "{}"], ['{"a": null}']),
    ({**AB, "minProperties": 1, "maxProperties": 1}, ['{"b": null}'], ["{}"]),
    (
        {**fields(a="boolean", b="null"), "if": {"properties": {"a": {"const": True}}}}
        | {"then": {"required": ["b"]}},
        ['{"a": false}', '{"a": true, "b": null}'],
        ['{"a": true}'],
    ),
    (
        {"patternProperties": {"^a": {"type": "null"}, "b$": {"type": "boolean"}}},
        ['{"ax": null, "xb": true}'],
        ['{"ab": null}', '{"x": 1}'],
    ),
    ({"allOf": [AB], "unevaluatedProperties": False}, ['{"a": null}'], ['{"c": 1}']),
    ({"items": {"type": "integer"}, "contains": {"const": 7}}, ["[7, 1]"], ["[1]", "[]"]),
    ({**DRAFT4, "items": [{"const": 1, "enum": [1]}], "additionalItems": False}, ["[1]"], ["[2]"]),
    ({"items": {"type": "null"}, "minItems": 2, "maxItems": 2**40}, ["[null, null]"], ["[null]"]),
    ({"properties": {"a": {"$ref": "#"}, "b": False}}, ['{"a": {"a": {}}}'], ['{"b": 1}']),
    ({"pattern": r"^\[[^]]{,2}\]$"}, ['"[]"', '"[ab]"'], ['"[abc]"', '"[]]"']),
    ({"pattern": "(?u)^[]a][^][]$"}, ['"]b"', '"ab"'], ['"a["', '"a]"', '"bb"']),
    ({"oneOf": [{"enum": [1, 2, 2]}, {"const": 1.0}, {"const": True}]}, ["2", "true"], ["1"]),
    ({"anyOf": [{"enum": [1, "a"], "type": "string"}, {"enum": ["a"]}]}, ['"a"'], ["1"]),
    ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", "type": "null"}}}, ["null"], ["1"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_schema_is_narrowed_to_valid_and_sensible_answers(schema, good, bad):
    grammar = compiled(json_schema=schema)
    assert [text for text in good + bad if can_write(grammar, text)] == good
    for seed in range(8):
        jsonschema.validate(json.loads(random_answer(grammar, seed)), schema)


@pytest.mark.parametrize("pattern", ["^[[:alpha:]_]{3}$", "^[^[:^digit:]]{1, 3}$"])
def test_a_pattern_in_pydantics_own_syntax_keeps_its_meaning(pattern):
    test_pydantic_reads_what_its_schemas_give(Annotated[str, Field(pattern=pattern)])


def test_javascripts_class_of_every_character_is_kept():
    grammar = compiled(json_schema={"pattern": "^[^][a-c]$"})
    assert [can_write(grammar, text) for text in ('"xa"', '"]a"', '"x"')] == [True, True, False]


def test_the_digits_of_a_duration_end():
    grammar = compiled(json_schema={"type": "string", "format": "duration"})
    assert can_write(grammar, '"P2DT604800S"')
    assert not can_write(grammar, '"P1000000000D"')


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"const": f"v{n}", "title": f"Value {n}"} for n in range(2500)]},
        {"anyOf": [{"const": f"v{n}", "type": "string"} for n in range(2500)]},
        {"anyOf": [{"enum": [f"v{n}" for n in range(8000)]}, {"type": "null"}]},
    ],
    ids=["titled", "typed", "optional"],
)
def test_a_long_list_of_values_is_accepted_however_it_is_spelt(schema):
    grammar = compiled(json_schema=schema)
    assert can_write(grammar, '"v2499"')
    assert not can_write(grammar, '"v9999"')


def test_a_number_is_allowed_exactly_when_it_is_within_its_bounds():
    rng = random.Random(0)

    def number():
        return round(rng.uniform(-1, 1) * 10 ** rng.randrange(4), rng.randrange(3)) + 0.0

    for _ in range(40):
        low, high = sorted([number(), number()])
        grammar = compiled(json_schema={"type": "number", "minimum": low, "maximum": high})
        for value in [low, high, round(low - 0.001, 3), round(high + 0.001, 3), number(), number()]:
            assert can_write(grammar, str(value)) == (low <= value <= high), (low, high, value)


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        ({"oneOf": [{"minimum": 0}, {"maximum": 9}]}, "5", r"oneOf fails at \$"),
        ({"items": {"not": {"const": 3}}}, "[1, 3]", r"not fails at \$\[1\]"),
        (of(set[float]), "[1, 1.0]", "uniqueItems"),
        ({"contains": {"const": 1}, "maxContains": 1}, "[1, 1]", "maxContains"),
    ],
)
def test_what_is_not_narrowed_fails_by_name_when_the_answer_ends(schema, text, fault):
    matcher = compiled(json_schema=schema).start()
    with pytest.raises(RequestError, match=fault):
        list(map(matcher.accept, [*BYTES.encode(text), *BYTES.end_tokens]))


def test_the_check_takes_decimal_steps_as_they_are_written():
    schema = Schema({"multipleOf": 0.01}, "json_schema")
    schema.check("19.99")
    with pytest.raises(RequestError, match="multipleOf"):
        schema.check("19.995")


def test_the_check_of_a_pattern_never_backtracks():
    with pytest.raises(RequestError, match="pattern fails"):
        Schema({"pattern": "^(a+)+$"}, "json_schema").check(f'"{"a" * 5000}!"')


def test_the_check_of_exponential_combinators_gives_up():
    twice = {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(60)}
    schema = Schema({"$ref": "#/$defs/n0", "$defs": {**twice, "n60": {"type": "string"}}}, "tools")
    with pytest.raises(RequestError, match="could not be checked: it is too complex"):
        schema.check('"a"')


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(RequestError, match="points to nothing within the schema"):
            compiled(json_schema={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(BlockingIOError):
            server.accept()
