"""jsonschema within a limit of time, and without Python's backtracking regexes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from time import thread_time
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from inkstream.sampling.grammar.schemas.nodes import (
    NOTHING,
    Node,
    SchemaError,
    TooComplexError,
    comparable,
)
from inkstream.sampling.grammar.schemas.patterns import Pattern

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Node], Errors]

_current: ContextVar["Validator"] = ContextVar("validator")


class Validator:
    """Holds the compiled patterns and enums of one schema. Use it inside `within`."""

    def __init__(self) -> None:
        self._patterns: dict[str, Pattern | str] = {}
        self._enums: dict[Node, set[object]] = {}
        self._deadline = 0.0

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Allow this much of the thread's processor time, which other load does not use up."""
        self._deadline = thread_time() + seconds
        entered = _current.set(self)
        try:
            yield
        except RecursionError:
            raise SchemaError("it is nested too deeply") from None
        finally:
            _current.reset(entered)

    def check_time(self) -> None:
        if thread_time() > self._deadline:
            raise TooComplexError("it is too complex, and takes too long to work through")

    def pattern(self, source: str) -> Pattern:
        self.check_time()
        if source not in self._patterns:
            try:
                self._patterns[source] = Pattern(source)
            except SchemaError as error:
                self._patterns[source] = str(error)
        if isinstance(pattern := self._patterns[source], str):
            raise SchemaError(pattern)
        return pattern

    def listed(self, node: Node) -> set[object]:
        """The values of an `enum`, so that trying each of them against it takes linear time."""
        if node not in self._enums:
            self._enums[node] = set(map(comparable, node["enum"]))
        return self._enums[node]

    def matching(self, node: Node, name: str) -> list[Node]:
        """The subschemas that `properties` and `patternProperties` give to a name."""
        named = [node["properties"][name]] if name in node.get("properties", ()) else []
        patterns = node.get("patternProperties", {}).items()
        return named + [each for source, each in patterns if self.pattern(source).found_in(name)]

    def fault(self, value: object, node: Node) -> str | None:
        """The first keyword that `value` breaks, and where."""
        error = next(_Bounded(node).iter_errors(value), None)
        if error is None:
            return None
        path = list(error.schema_path)
        keyword = path[-2:][0] if error.schema is NOTHING else error.validator
        return f"{keyword} fails at {error.json_path[:200]}"


def _enum(_: Any, __: list[Any], value: Any, node: Node) -> Errors:
    if comparable(value) not in _current.get().listed(node):
        yield ValidationError("not listed")


def _pattern(_: Any, source: str, value: Any, __: Node) -> Errors:
    if isinstance(value, str) and not _current.get().pattern(source).found_in(value):
        yield ValidationError("no match")


def _pattern_properties(validator: Any, patterns: dict[str, Node], value: Any, _: Node) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for each in _current.get().matching(Node(patternProperties=patterns), name):
            yield from validator.descend(value[name], each, path=name)


def _additional_properties(validator: Any, others: Node, value: Any, node: Node) -> Errors:
    for name in value if isinstance(value, dict) else ():
        if not _current.get().matching(node, name):
            yield from validator.descend(value[name], others, path=name)


def _unevaluated_properties(validator: Any, others: Node, value: Any, node: Node) -> Errors:
    if not isinstance(value, dict):
        return
    names, applied = set(value), [node]
    for part in applied:
        if "additionalProperties" in part or (part is not node and "unevaluatedProperties" in part):
            return
        names = {name for name in names if not _current.get().matching(part, name)}
        inner = [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
        inner += [each for name, each in part.get("dependentSchemas", {}).items() if name in value]
        if "if" in part:
            taken = "then" if validator.evolve(schema=part["if"]).is_valid(value) else "else"
            inner += [part[key] for key in ("if", taken) if key in part]
        applied += [each for each in inner if validator.evolve(schema=each).is_valid(value)]
    for name in sorted(names):
        yield from validator.descend(value[name], others, path=name)


def _multiple_of(validator: Any, step: float, value: Any, _: Node) -> Errors:
    # As decimals, because 19.99 is no multiple of 0.01 in binary.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("no multiple")


def _unique_items(_: Any, __: bool, value: Any, ___: Node) -> Errors:
    if isinstance(value, list) and len(set(map(comparable, value))) < len(value):
        yield ValidationError("a repeat")


def _timed(keyword: Keyword) -> Keyword:
    def timed(validator: Any, argument: Any, value: Any, node: Node) -> Errors:
        _current.get().check_time()
        return keyword(validator, argument, value, node)

    return timed


_KEYWORDS: dict[str, Any] = {
    **Draft202012Validator.VALIDATORS,
    "enum": _enum,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
}
_Bounded: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _timed(keyword) for name, keyword in _KEYWORDS.items()}
)
