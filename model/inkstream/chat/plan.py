"""A `Plan` says how an answer is constrained and parsed.

Plans are cached, because an agent sends the same tools at every turn.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache, cached_property, lru_cache, partial

from pydantic import BaseModel

from inkstream.chat.budget import ReasoningBudget
from inkstream.chat.constraint import Either, TurnConstraint, Watch, guards, stem_of
from inkstream.chat.dialect import Dialect
from inkstream.chat.messages import Function
from inkstream.chat.outline import Layout, Section, Symbols
from inkstream.chat.template import Json
from inkstream.chat.toolset import Toolset
from inkstream.errors import RequestError
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.grammar import Grammar, Schema, literal
from inkstream.sampling.grammar.regexes import regex_rule
from inkstream.text.tokenizer import Tokenizer

CACHED_PLANS = 8
MAX_CHARACTERS = 262_144
"""Of all tools and the schema together, as JSON."""


class Reasoning(StrEnum):
    OFF = auto()
    POSSIBLE = auto()
    OPEN = auto()  # the prompt has begun it


class PlanKey(BaseModel):
    """Everything that a plan depends on."""

    functions: list[Function]
    must_call: bool
    parallel: bool
    json_schema: Json | None
    regex: str | None
    ignore_eos: bool
    skip_special_tokens: bool
    reasoning: Reasoning
    trim_space: bool


@dataclass(frozen=True)
class Plan:
    layout: Layout
    symbols: Symbols
    silent: frozenset[int]
    """The tokens that show no text."""
    tools: Toolset | None = None
    schema: Schema | None = None
    """The response schema, if the reader has to check the finished text against it."""
    constraint: Constraint | None = None

    def spell(self, token: int) -> str:
        return self.symbols.piece(token, self.silent)


class Planner:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._symbols = Symbols(tokenizer, dialect.reply_markup)
        self._guards = cache(partial(guards, tokenizer=tokenizer))
        self._cached = lru_cache(CACHED_PLANS)(self._compile)

    def plan(self, asked: PlanKey) -> Plan:
        formed = asked.json_schema is not None or asked.regex is not None
        if not asked.functions and not (formed and asked.reasoning is not Reasoning.OFF):
            return self._unconstrained(asked)  # the engine applies any schema or regex
        if len(key := _as_json(asked)) > MAX_CHARACTERS:
            param = "tools" if asked.functions else "json_schema"
            raise RequestError(
                f"{param} has more than the limit of {MAX_CHARACTERS} characters", param
            )
        return self._cached(key)

    def with_budget(self, plan: Plan, tokens: int | None) -> Plan:
        if tokens is None or plan.layout.reasoning is None:
            return plan
        budget = ReasoningBudget(tokens, plan.layout, plan.spell, self._closing, plan.constraint)
        return replace(plan, constraint=budget)

    @cached_property
    def _closing(self) -> Grammar:
        assert self._dialect.reasoning
        marker = self._literal(self._dialect.reasoning.close)
        return Grammar(rf"start: /\n/? {marker}", self._tokenizer, "reasoning_budget")

    def _unconstrained(self, asked: PlanKey) -> Plan:
        markup, spell = self._dialect.reasoning, self._symbols.spell
        layout = Layout(trim_space=asked.trim_space)
        if markup and asked.reasoning is not Reasoning.OFF:
            spelt = replace(markup, open=spell(markup.open), close=spell(markup.close))
            is_open = asked.reasoning is Reasoning.OPEN
            layout = replace(layout, reasoning=spelt, reasoning_is_open=is_open)
        silent = self._tokenizer.special_tokens if asked.skip_special_tokens else frozenset()
        return Plan(layout, self._symbols, silent)

    def _compile(self, key: str) -> Plan:
        asked, markup = PlanKey.model_validate(json.loads(key)), self._dialect.calls
        plan = self._unconstrained(asked)
        answers = {}  # Lark for each kind of answer, by the field that asks for it
        if asked.regex is not None and not asked.must_call:
            answers["regex"] = regex_rule(asked.regex)
        elif asked.json_schema is not None and not asked.must_call:
            schema = Schema(asked.json_schema, "json_schema")
            plan, answers["json_schema"] = replace(plan, schema=schema), schema.rule
        is_free = not answers and not asked.must_call
        if asked.functions:
            tools = Toolset(asked.functions, asked.parallel, markup, self._tokenizer)
            plan = replace(plan, tools=tools, layout=self._with_calls(plan.layout, tools, is_free))
            answers["tools"] = f"{self._literal(markup.open)} calls\n{tools.rules}"

        def grammar(start: str) -> Constraint:
            compile_lark = partial(Grammar, tokenizer=self._tokenizer, ignore_eos=asked.ignore_eos)
            grammars = [
                compile_lark(f"start: {start}\nanswer: {answer}", param=param)
                for param, answer in answers.items()
            ]
            return Either(grammars) if len(grammars) > 1 else grammars[0]

        constrain = self._watch_for_calls if is_free else self._hold_answer
        return replace(plan, constraint=constrain(plan, grammar))

    def _with_calls(self, layout: Layout, tools: Toolset, is_free: bool) -> Layout:
        markup, spell = tools.markup, self._symbols.spell
        if is_free and markup.anywhere:
            return replace(layout, call_trigger=spell(markup.trigger))
        # A JSON answer may hold a marker in a string, so beside one, calls can only come first.
        if is_free or markup.anywhere:
            return replace(layout, call_openers=(spell(markup.trigger),))
        # It may also begin just as Llama's calls do.
        heads = [spell(markup.open) + name + markup.after_name for name in tools.schemas]
        return replace(layout, call_openers=tuple(heads))

    def _watch_for_calls(self, plan: Plan, grammar: Callable[[str], Constraint]) -> Constraint:
        markup = self._dialect.calls
        stem = stem_of(markup.trigger, self._symbols)
        sections = (Section.OPENING, Section.ANSWER, *[Section.TEXT] * markup.anywhere)
        calls = grammar(f"{self._literal(markup.open.removeprefix(stem))} calls")
        stem = self._symbols.spell(stem)
        watch = Watch(sections, stem, self._guards(stem), calls)
        return TurnConstraint(plan.spell, plan.layout, watch)

    def _hold_answer(self, plan: Plan, grammar: Callable[[str], Constraint]) -> Constraint:
        markup, layout = self._dialect.reasoning, plan.layout
        if not (markup and layout.reasoning):
            return grammar("answer")
        stem = stem_of(markup.close, self._symbols)
        answer = grammar(rf"{self._literal(markup.close.removeprefix(stem))} /\n{{1,2}}/? answer")
        stem = self._symbols.spell(stem)
        # The turn may not end before it has its answer.
        masks = self._guards(stem, banned=self._tokenizer.end_tokens)
        watch = Watch((Section.REASONING,), stem, masks, answer)
        opening = None
        if not layout.reasoning_is_open:
            opening = grammar(rf"{self._literal(markup.open)} /\n+/? | answer")
        return TurnConstraint(plan.spell, layout, watch, opening)

    def _literal(self, text: str) -> str:
        return literal(text, self._tokenizer) if text else ""


def _as_json(asked: PlanKey) -> str:
    try:
        return json.dumps(asked.model_dump(), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not plain JSON: {error}", "json_schema") from None
