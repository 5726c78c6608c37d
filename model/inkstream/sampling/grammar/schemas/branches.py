"""Combinators multiplied out: the plain cases that a value may fall under."""

from collections.abc import Callable, Iterable
from typing import Any

from inkstream.sampling.grammar.schemas.nodes import ANYTHING, TYPES, Node

MOST_COMBINATIONS = 32
"""Of choices that stand side by side. Further ones are left to the check of the answer."""

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS_OF = {
    "object": {"properties", "patternProperties", "additionalProperties", "required"}
    | {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
    | {"unevaluatedItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
}

Choice = list[list[Node]]
"""Options, each of which is some nodes that hold together."""


class Branch(tuple[Node, ...]):
    """Nodes that all hold of one value."""

    def each(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self if keyword in node]

    def has(self, keywords: Iterable[str]) -> bool:
        return any(keyword in node for keyword in keywords for node in self)

    def names(self, keyword: str) -> dict[str, None]:
        """The names under `properties`, `required` or the like, in order."""
        return {name: None for names in self.each(keyword) for name in names}

    def counts(self, of: str) -> tuple[int, int | None]:
        """The limits on "Length", "Items" or "Properties"."""
        return max(self.each(f"min{of}"), default=0), min(self.each(f"max{of}"), default=None)

    def types(self) -> list[str]:
        """The types that are allowed. Where "number" is, "integer" is too."""
        lists = [[*names, "integer"] if "number" in names else names for names in self.each("type")]
        return [name for name in TYPES if all(name in names for names in lists)]


def together(nodes: Iterable[Node]) -> Branch:
    """`nodes` with all that their `allOf` brings in."""
    found: dict[Node, None] = {}
    waiting = list(nodes)[::-1]
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += node.get("allOf", [])[::-1]
    return Branch(node for node in found if node.keys() - {"allOf"})


class Branches:
    """Remembers the nodes that it makes, so that a recursive schema comes back to the same ones."""

    def __init__(self, check_time: Callable[[], None]) -> None:
        self._check_time = check_time
        self._opposites: dict[Node, Node] = {}
        self._choices: dict[Node, list[Choice]] = {}
        self._branches: dict[Branch, list[Branch]] = {}

    def opposite(self, node: Node) -> Node:
        return self._opposites.setdefault(node, Node({"not": node}))

    def of(self, nodes: Iterable[Node]) -> list[Branch]:
        self._check_time()
        start = together(nodes)
        if start not in self._branches:
            self._branches[start] = self._multiply_out(start)
        return self._branches[start]

    def _multiply_out(self, start: Branch) -> list[Branch]:
        # Each open choice is listed with the number of branches that have to make it.
        waiting = [(start, [(choice, 1) for node in start for choice in self._choices_in(node)])]
        finished = []
        while waiting:
            branch, choices = waiting.pop()
            if not branch.types():
                continue
            if not choices:
                finished.append(branch)
                continue
            (options, copies), *rest = choices
            if copies > 1 and copies * len(options) > MOST_COMBINATIONS:
                waiting.append((branch, rest))
                continue
            rest = [(choice, count * len(options)) for choice, count in rest]
            for option in reversed(options):
                self._check_time()
                known = set(branch)
                added = [node for node in together(option) if node not in known]
                opened = [(choice, 1) for node in added for choice in self._choices_in(node)]
                waiting.append((Branch([*branch, *added]), opened + rest))
        return finished

    def _choices_in(self, node: Node) -> list[Choice]:
        if node in self._choices:
            return self._choices[node]
        choices = self._choices[node] = []
        if "anyOf" in node:
            choices.append([[option] for option in node["anyOf"]])
        if "oneOf" in node:
            others = [self.opposite(option) for option in node["oneOf"]]
            choices.append([])
            for index, option in enumerate(node["oneOf"]):
                self._check_time()
                choices[-1].append([option, *others[:index], *others[index + 1 :]])
        if "if" in node:
            then, otherwise = node.get("then", ANYTHING), node.get("else", ANYTHING)
            choices.append([[node["if"], then], [self.opposite(node["if"]), otherwise]])
        for name, needs in node.get("dependentSchemas", {}).items():
            present = Node(type=["object"], required=[name])
            choices.append([[present, needs], [self.opposite(present)]])
        return choices
