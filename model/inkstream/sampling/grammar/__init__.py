"""Constrained output: llguidance tells which tokens keep an answer valid."""

from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.grammar.compiled import Grammar, GrammarMatcher
from inkstream.sampling.grammar.regexes import regex_rule
from inkstream.sampling.grammar.schema import Schema
from inkstream.sampling.grammar.vocabulary import literal
from inkstream.text.tokenizer import Tokenizer

__all__ = ["Grammar", "GrammarMatcher", "Schema", "constraint_for", "literal"]


def constraint_for(options: GenerateOptions, tokenizer: Tokenizer) -> Constraint | None:
    """The `json_schema` or `regex` of some options, compiled."""
    if options.regex is not None:
        param, rule, check = "regex", regex_rule(options.regex), None
    elif options.json_schema is not None:
        schema = Schema(options.json_schema, "json_schema")
        param, rule, check = "json_schema", schema.rule, schema.check
    else:
        return None
    return Grammar(f"start: {rule}", tokenizer, param, check=check, ignore_eos=options.ignore_eos)
