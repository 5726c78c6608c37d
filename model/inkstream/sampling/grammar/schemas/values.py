"""What the writers of objects and arrays share: a rule for each value inside them."""

from collections.abc import Iterable
from typing import Any

from inkstream.sampling.grammar.schemas.branches import Branch, Branches, together
from inkstream.sampling.grammar.schemas.nodes import Node, comparable
from inkstream.sampling.grammar.schemas.numbers import bounds
from inkstream.sampling.grammar.schemas.rules import Rules
from inkstream.sampling.grammar.schemas.scalars import LARGEST_COUNT, Scalars
from inkstream.sampling.grammar.schemas.validation import Validator

COMMA = '", "'
FEW_INTEGERS = 63


class Values:
    def __init__(self, validator: Validator) -> None:
        self.validator = validator
        self.rules = Rules()
        self.scalars = Scalars(self.rules, validator)
        self.branches = Branches(validator.check_time)
        self.unwritten: list[tuple[str, Branch]] = []
        self._names: dict[frozenset[Node], str] = {}

    def rule(self, nodes: Iterable[Node]) -> str:
        """The rule for a value under all of `nodes`. It is written later, so nothing recurses."""
        self.validator.check_time()
        branch = together(nodes)
        if (key := frozenset(branch)) not in self._names:
            self._names[key] = self.rules.add()
            self.unwritten.append((self._names[key], branch))
        return self._names[key]

    def allowed(self, branch: Branch, candidates: Iterable[Any] | None = None) -> list[Any]:
        """Those of `candidates`, or else of the shortest `enum`, that are valid under `branch`."""
        nodes = list(branch)
        if candidates is None:
            source = min((node for node in nodes if "enum" in node), key=lambda n: len(n["enum"]))
            candidates = source["enum"]
            nodes[nodes.index(source)] = Node({k: v for k, v in source.items() if k != "enum"})
        rest = Node(allOf=nodes)
        return [each for each in candidates if not self.validator.fault(each, rest)]

    def finite(self, nodes: Iterable[Node]) -> list[Any] | None:
        """All values under `nodes`, if they are listed or few."""
        found = []
        for branch in self.branches.of(nodes):
            if branch.has(["enum"]):
                found += self.allowed(branch)
            elif set(branch.types()) <= {"boolean", "null"}:
                found += self.allowed(branch, [True, False, None])
            elif branch.types() == ["integer"]:
                low, high = map(int, bounds(branch, whole=True))
                if high - low >= FEW_INTEGERS:
                    return None
                found += self.allowed(branch, range(low, high + 1))
            else:
                return None
        return list({comparable(each): each for each in found}.values())

    def more(self, item: str, least: int, most: int | None) -> str:
        """A rule for `least` to `most` further items, each after a comma."""
        productions: list[list[str]] = [] if least > 0 else [[]]
        if most is None or most >= max(least, 1):
            upper = "" if most is None or most > LARGEST_COUNT else most
            productions.append([f"{self.rules.add([COMMA, item])}{{{max(least, 1)},{upper}}}"])
        return self.rules.add(*productions)
