"""Constrained output: llguidance tells which tokens keep an answer valid."""

from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.grammar.compiled import Grammar, GrammarMatcher
from inkstream.sampling.grammar.regexes import may_tangle, regex_rule
from inkstream.sampling.grammar.schemas import Schema
from inkstream.sampling.grammar.vocabulary import literal
from inkstream.text.tokenizer import Tokenizer

__all__ = ["Grammar", "GrammarMatcher", "Schema", "constraint_for", "literal"]


def constraint_for(options: GenerateOptions, tokenizer: Tokenizer) -> Constraint | None:
    """The `json_schema` or `regex` of some options, compiled."""
    ignore_eos = options.ignore_eos
    if options.regex is not None:
        lark = f"start: {regex_rule(options.regex)}"
        grammar = Grammar(lark, tokenizer, "regex", ignore_eos=ignore_eos)
        if may_tangle(options.regex):
            grammar.rehearse(options.max_new_tokens)
        return grammar
    if options.json_schema is None:
        return None
    schema = Schema(options.json_schema, "json_schema")
    lark = f"start: {schema.rule}"
    return Grammar(lark, tokenizer, "json_schema", check=schema.check, ignore_eos=ignore_eos)
