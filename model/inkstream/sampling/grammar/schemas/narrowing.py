"""A grammar for a sensible subset of the values that a schema allows."""

from typing import Any

from inkstream.sampling.grammar.schemas.arrays import array
from inkstream.sampling.grammar.schemas.branches import KEYWORDS_OF, Branch
from inkstream.sampling.grammar.schemas.nodes import Node, SchemaError, TooComplexError
from inkstream.sampling.grammar.schemas.objects import ObjectWriter
from inkstream.sampling.grammar.schemas.rules import Production
from inkstream.sampling.grammar.schemas.validation import Validator
from inkstream.sampling.grammar.schemas.values import Values


def narrowed(root: Node, validator: Validator) -> str:
    """The Lark grammar. A part that cannot be written is left out, unless it is required."""
    values = Values(validator)
    start = values.rule([root])
    while values.unwritten:
        name, nodes = values.unwritten.pop()
        for branch in values.branches.of(nodes):
            for kind in _kinds(branch):
                try:
                    values.rules.productions[name] += _productions(values, branch, kind)
                except TooComplexError:
                    raise
                except SchemaError as error:
                    values.rules.obstacles.setdefault(name, str(error))
        if not values.rules.productions[name]:
            values.rules.obstacles.setdefault(name, "no value has every type that is asked for")
    return values.rules.lark(start)


def _kinds(branch: Branch) -> list[str]:
    """The types to write. Without `type`, those that the other keywords speak of."""
    if branch.has(["enum"]):
        return ["enum"]
    kinds = branch.types()
    if not branch.has(["type"]):
        kinds = [kind for kind in kinds if branch.has(KEYWORDS_OF.get(kind, ()))] or kinds
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _productions(values: Values, branch: Branch, kind: str) -> list[Production]:
    values.validator.check_time()
    if kind in ("enum", "boolean", "null"):
        literals: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
        if allowed := values.allowed(branch, literals.get(kind)):
            return values.scalars.listed(allowed)
        raise SchemaError("false, enum, const, not or oneOf leaves no value")
    # `not`, `oneOf` and `if` name rivals: branches under which the value must not be valid.
    rivals = [rival for node in branch.each("not") for rival in values.branches.of([node])]
    rivals = [rival for rival in rivals if kind in rival.types()]
    if any(not rival.has([*KEYWORDS_OF[kind], "enum", "not"]) for rival in rivals):
        raise SchemaError(f"not or oneOf rules out every {kind}")
    if kind == "string":
        patterns = [source for rival in rivals for source in rival.each("pattern")[:1]]
        listed = [each for rival in rivals for enum in rival.each("enum")[:1] for each in enum]
        texts = [each for each in listed if isinstance(each, str)]
        return [[values.scalars.string(branch, patterns, texts)]]
    rivals = [rival for rival in rivals if not rival.has(["enum"])]
    if kind == "object":
        return ObjectWriter(values, branch).productions(rivals)
    if kind == "array":
        return array(values, branch, rivals)
    return [[values.scalars.number(branch, whole=kind == "integer")]]
