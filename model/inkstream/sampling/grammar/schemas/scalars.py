"""Lark for strings, numbers and listed values."""

import json
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from inkstream.sampling.grammar.schemas.branches import Branch
from inkstream.sampling.grammar.schemas.nodes import SchemaError, quoted
from inkstream.sampling.grammar.schemas.numbers import bounds, number_terminal
from inkstream.sampling.grammar.schemas.patterns import can_match
from inkstream.sampling.grammar.schemas.rules import Production, Rules
from inkstream.sampling.grammar.schemas.validation import Validator

LARGEST_COUNT = 1_000_000  # of characters or items. No answer is longer.
LARGEST_MULTIPLE = 10**15

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}

# llguidance's own formats allow a 29 February in any year, a leap second and endless digits.
_LEAP_YEAR = "(..(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = f"([1-9]...|0[1-9]..)-(.[^2]-..|12-..|02-[01].|02-2[0-8])|{_LEAP_YEAR}-02-29"
_TIME = r"..:..:[0-5].(\.[0-9]{1,9})?(Z|[+-].*)"
_CALENDAR = {"date": f"^({_DATE})$", "time": f"^{_TIME}$", "date-time": f"^({_DATE})T{_TIME}$"}
_CALENDAR["duration"] = "^([A-Z]+[0-9]{1,6})+[A-Z]$"


def text_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def value_literal(value: object) -> str:
    """Lark for a scalar as JSON writes it."""
    return text_literal(json.dumps(value, ensure_ascii=False))


class Scalars:
    """SchemaError where no value can be written."""

    def __init__(self, rules: Rules, validator: Validator) -> None:
        self._rules = rules
        self._validator = validator
        self._usable: dict[str, bool] = {}

    def listed(self, values: list[Any]) -> list[Production]:
        plain = [value_literal(each) for each in values if not isinstance(each, list | dict)]
        nested = [list(_pieces(each)) for each in values if isinstance(each, list | dict)]
        return nested + ([[self._rules.terminal(" | ".join(plain))]] if plain else [])

    def string(
        self, branch: Branch, not_patterns: Iterable[str] = (), not_texts: Iterable[str] = ()
    ) -> str:
        least, most = branch.counts("Length")
        if least > (LARGEST_COUNT if most is None else min(most, LARGEST_COUNT)):
            raise SchemaError(f"minLength {least} is more than maxLength or any answer allows")
        most = most if most is not None and most <= LARGEST_COUNT else None
        patterns = [self._validator.pattern(source) for source in branch.each("pattern")]
        banned = [self._validator.pattern(source).terminal for source in not_patterns]
        banned += map(text_literal, not_texts)
        if not banned:
            schema: dict[str, Any] = {"type": "string", "minLength": least}
            schema |= {} if most is None else {"maxLength": most}
            known = [name for name in branch.each("format") if name in _FORMATS][:1]
            wanted = [{"pattern": pattern.regex} for pattern in patterns]
            formats = [{"format": name} for name in known]
            formats += [{"pattern": _CALENDAR[name]} for name in known if name in _CALENDAR]
            for parts in (wanted + formats, wanted):
                rule = f"%json {json.dumps(schema | ({'allOf': parts} if parts else {}))}"
                if not parts or self._is_usable(f"start: {rule}"):
                    return self._rules.shared(rule)
        # A terminal can look ahead and exclude, but only over characters that need no escape.
        plain = rf'/[^"\\\x00-\x1F\x7F]{{{least},{"" if most is None else most}}}/'
        terms = [plain, *(pattern.terminal for pattern in patterns)]
        terms += [f"~({' | '.join(banned)})"] if banned else []
        terminal = rf'"\"" ({" & ".join(terms)}) "\""'
        if not self._is_usable(f"start: TEXT\nTEXT: {terminal}"):
            sources = quoted(branch.each("pattern"))
            raise SchemaError(f"no string was found for pattern {sources} and the keywords by it")
        return self._rules.terminal(terminal)

    def number(self, branch: Branch, whole: bool) -> str:
        low, high = bounds(branch, whole)
        steps = [Fraction(str(step)) for step in branch.each("multipleOf")]
        if not steps:
            if terminal := number_terminal(low, high, whole):
                return self._rules.terminal(terminal)
            raise SchemaError("no number lies between minimum and maximum")
        step = Fraction(
            math.lcm(*(step.numerator for step in steps)),
            1 if whole else math.gcd(*(step.denominator for step in steps)),
        )
        low, high = max(low, Fraction(-LARGEST_MULTIPLE)), min(high, Fraction(LARGEST_MULTIPLE))
        first, last = math.ceil(low / step), math.floor(high / step)
        if first > last:
            raise SchemaError("no multipleOf lies between minimum and maximum")
        if last - first < 1000:
            multiples = (step * count for count in range(first, last + 1))
            values = [int(each) if each % 1 == 0 else float(each) for each in multiples]
            return self.listed(values)[0][0]
        schema = {"type": "integer" if step % 1 == 0 else "number", "multipleOf": float(step)}
        schema |= {"minimum": float(first * step), "maximum": float(last * step)}
        if not self._is_usable(f"start: {(rule := f'%json {json.dumps(schema)}')}"):
            raise SchemaError(f"multipleOf {float(step)} has too many digits")
        return self._rules.shared(rule)

    def _is_usable(self, lark: str) -> bool:
        self._validator.check_time()
        if lark not in self._usable:
            self._usable[lark] = can_match(lark)
        return self._usable[lark]


def _pieces(value: object) -> Iterator[str]:
    """A value cut where any other is cut, since the lexer takes the longest piece that it can."""
    if not isinstance(value, list | dict):
        yield value_literal(value)
        return
    yield '"{"' if isinstance(value, dict) else '"["'
    for index, each in enumerate(value):
        yield from ['", "'] if index else []
        yield from _pieces(each)
        yield from ['": "', *_pieces(value[each])] if isinstance(value, dict) else []
    yield '"}"' if isinstance(value, dict) else '"]"'
