"""The rules of a Lark grammar as they are written, less those that can never finish."""

import re
from collections import defaultdict

from inkstream.sampling.grammar.schemas.nodes import SchemaError, TooComplexError

MOST_RULES = 20_000

Production = list[str]
"""Pieces of Lark. One that refers to a rule begins with its name."""

_RULE_NAME = re.compile(r"r\d+")


class Rules:
    def __init__(self) -> None:
        self.productions: dict[str, list[Production]] = {}
        self.obstacles: dict[str, str] = {}
        """Why a rule lacks productions."""
        self._heads: dict[str, str] = {}
        self._shared: dict[str, str] = {}
        self._terminals: dict[str, str] = {}

    def add(self, *productions: Production, suffix: str = "") -> str:
        """The name of a new rule, whose definition has `suffix` after that name."""
        if len(self.productions) >= MOST_RULES:
            raise TooComplexError(f"it is too complex, and needs over {MOST_RULES} rules")
        name = f"r{len(self.productions)}"
        self.productions[name] = list(productions)
        self._heads[name] = name + suffix
        return name

    def shared(self, lark: str) -> str:
        """The one rule whose right side is `lark`."""
        if lark not in self._shared:
            self._shared[lark] = self.add([lark])
        return self._shared[lark]

    def terminal(self, lark: str) -> str:
        return self._terminals.setdefault(lark, f"T{len(self._terminals)}")

    def lark(self, start: str) -> str:
        finishing = self._finishing()
        if start not in finishing:
            raise SchemaError(self._obstacle(start, finishing))
        lines, reached, seen = [f"start: {start}"], [start], {start}
        for name in reached:
            usable = [each for each in self.productions[name] if finishing >= set(_needs(each))]
            right = "\n | ".join(" ".join(each) or '""' for each in usable)
            lines.append(f"{self._heads[name]}: {right}")
            for needed in (needed for each in usable for needed in _needs(each)):
                if needed not in seen:
                    seen.add(needed)
                    reached.append(needed)
        return "\n".join(lines + [f"{name}: {lark}" for lark, name in self._terminals.items()])

    def _finishing(self) -> set[str]:
        """The rules that some finite text matches. Any other would lead into a dead end."""
        waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
        ready = []
        for name, productions in self.productions.items():
            for missing in map(set, map(_needs, productions)):
                for needed in missing:
                    waiting[needed].append((name, missing))
                if not missing:
                    ready.append(name)
        for name in ready:
            for user, missing in waiting.pop(name, ()):
                missing.remove(name)
                if not missing:
                    ready.append(user)
        return set(ready)

    def _obstacle(self, start: str, finishing: set[str]) -> str:
        blocked, seen = [start], finishing | {start}
        for name in blocked:
            if name in self.obstacles:
                return self.obstacles[name]
            needs = {needed: None for each in self.productions[name] for needed in _needs(each)}
            blocked += [needed for needed in needs if needed not in seen]
            seen.update(needs)
        return "every value would have to contain itself, through a required $ref"


def _needs(production: Production) -> list[str]:
    return [name[0] for piece in production if (name := _RULE_NAME.match(piece))]
