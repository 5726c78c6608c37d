import gc
import itertools
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from inkstream.errors import RequestError
from inkstream.sampling.grammar import compiled as compiled_module
from inkstream.sampling.grammar.regexes import parse, written
from tests.support.constraints import allowed, can_write, compiled, random_answer


@pytest.mark.parametrize(
    "body",
    ["a+b?", "b*a+", "a*b?", "c?a+b*", "[ab]+b?c?", "a{1,2}b?", "b?a{1,2}", "(a+)", "a+?b??"],
)
@pytest.mark.parametrize("count", ["{0,3}", "{1,3}", "{2,4}"])
def test_an_untangled_regex_matches_the_same_texts(body, count):
    regex = f"({body}){count}"
    before, after = re.compile(regex), re.compile(written(*parse(regex)))
    assert after.pattern.startswith("(?:")
    for length in range(8):
        for text in map("".join, itertools.product("abc", repeat=length)):
            assert bool(before.fullmatch(text)) == bool(after.fullmatch(text)), text


@pytest.mark.parametrize("regex", [r"(\S+\s*){1,200}", r"(\w{1,10}\s?){1,200}"])
def test_counted_words_run_to_their_count(gpt2, regex):
    grammar = compiled(gpt2.tokenizer, regex=regex)
    assert can_write(grammar, " ".join(["several"] * 200), gpt2.tokenizer)
    assert not can_write(grammar, " ".join(["several"] * 201), gpt2.tokenizer)


def test_a_regex_that_would_fail_in_mid_answer_is_refused_at_once(gpt2):
    with pytest.raises(RequestError, match="too many ways"):
        compiled(gpt2.tokenizer, regex=r"(\w{1,10}\s?|-){1,500}")


def test_sequences_carry_on_when_their_lexer_is_full():
    grammar = compiled(regex="[a-z]*e[a-z]{30}", ignore_eos=True)
    first, text = grammar.origin, "".join(f"{n:b}" for n in range(6000)).encode()
    text = text.translate(bytes.maketrans(b"01", b"ex"))
    for start in range(0, len(text), 300):
        matcher = grammar.start()
        assert matcher.accept_bytes(text[start : start + 300])
        assert len(allowed(matcher)) == 26
    assert grammar.origin is not first


def test_a_new_lexer_changes_no_answer(monkeypatch):
    schema = {"items": {"type": "string", "maxLength": 3}, "uniqueItems": True, "minItems": 9}
    grammar = compiled(json_schema=schema)
    expected, first = random_answer(grammar, 0), grammar.origin
    monkeypatch.setattr(compiled_module, "SLOW_MASK_SECONDS_PER_TOKEN", 0)
    monkeypatch.setattr(compiled_module, "LEXER_LIFETIME_SECONDS", 0)
    for _ in range(2):
        assert random_answer(grammar, 0) == expected
        for thread in threading.enumerate():
            if thread.name == "inkstream-grammar":
                thread.join()
    assert grammar.origin is not first


def test_a_grammar_is_freed_without_the_cyclic_collector():
    gc.disable()
    try:
        grammar = compiled(json_schema={"properties": {"a": {"$ref": "#"}, "b": {"pattern": "^a"}}})
        random_answer(grammar, 0)
        references = [weakref.ref(grammar), weakref.ref(grammar.check.__self__._validator)]
        del grammar
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def chain(length, link):
    links = {f"{n}": link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, f"{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"json_schema": chain(1250, lambda ref: {"type": "array", "items": ref})}, "[[[]]]"),
        ({"json_schema": {"properties": {f"{n}": {} for n in range(900)}}}, '{"899": 1}'),
        ({"json_schema": {"items": {"type": "null"}, "maxItems": 999_999}}, "[null]"),
        ({"regex": "a?" * 500}, "aa"),
    ],
)
def test_a_deep_grammar_does_not_need_its_callers_stack(options, text):
    usual = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: can_write(compiled(**options), text)).result()
    finally:
        threading.stack_size(usual)
