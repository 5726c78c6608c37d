"""Lark for an object: its named properties in the schema's order, and then any others."""

from inkstream.sampling.grammar.schemas.branches import Branch, together
from inkstream.sampling.grammar.schemas.nodes import NOTHING, Node, SchemaError, quoted
from inkstream.sampling.grammar.schemas.rules import Production
from inkstream.sampling.grammar.schemas.scalars import LARGEST_COUNT, value_literal
from inkstream.sampling.grammar.schemas.values import COMMA, Values

COLON = '": "'

_STRING = Node(type=["string"])
_UNEXAMINED = ("not", "minProperties", "maxProperties", "propertyNames", "patternProperties")


class ObjectWriter:
    def __init__(self, values: Values, branch: Branch) -> None:
        self._values = values
        self._branch = branch
        self._required = set(branch.names("required"))
        self._least, self._most = branch.counts("Properties")
        self._keys = together(branch.each("propertyNames"))
        self._listed = values.finite([*self._keys, _STRING]) if self._keys else None
        names = [*branch.names("properties"), *branch.names("required"), *(self._listed or ())]
        self._taken = list(dict.fromkeys(names))
        self._named = {
            name: self._nodes(name)
            for name in values.allowed(self._keys, self._taken)
            if NOTHING not in self._nodes(name)
        }
        # A schema that names properties gets no others, unless it speaks of others.
        self._open = (
            not branch.has(["properties", "patternProperties"])
            or branch.has(["additionalProperties", "unevaluatedProperties"])
            or (self._least > len(self._named) and not branch.has(["patternProperties"]))
        ) and NOTHING not in self._nodes(None)

    def productions(self, rivals: list[Branch]) -> list[Production]:
        for rival in rivals:
            self._values.validator.check_time()
            self._differ_from(rival)
        if missing := sorted(self._required - self._named.keys()):
            raise SchemaError(f"{quoted(missing[0])} is required, and the schema forbids it")
        most = min(LARGEST_COUNT if self._most is None else self._most, LARGEST_COUNT)
        if max(self._least, len(self._required)) > most:
            raise SchemaError("required or minProperties needs more than maxProperties allows")
        return [['"{"', self._members(), '"}"']]

    def _members(self) -> str:
        """From the last property back, a rule for what may follow each count of earlier ones."""
        rules, least, most = self._values.rules, self._least, self._most
        other = self._other_member()
        if other is None and most is not None and most >= len(self._named):
            most = None
        if other is None and least > len(self._named):
            raise SchemaError("minProperties is more than the properties that are allowed")
        top = min(max(least, 1) if most is None else most, len(self._named))
        following = [self._ending(other, count, most) for count in range(top + 1)]
        for place, (name, nodes) in reversed(list(enumerate(self._named.items()))):
            member = [value_literal(name), COLON, self._values.rule(nodes)]
            before = []
            for count in range(min(top, place) + 1):
                options = [] if name in self._required else [[following[count]]]
                if count != most:
                    comma = [COMMA] if count else []
                    options.append([*comma, *member, following[min(count + 1, top)]])
                before.append(rules.add(*options))
            following = before
        return following[0]

    def _ending(self, other: str | None, count: int, most: int | None) -> str:
        options: list[Production] = [[]] if count >= self._least else []
        if other and count != most:
            room = None if most is None else most - count - 1
            more = self._values.more(other, self._least - count - 1, room)
            options.append([*([COMMA] if count else []), other, more])
        return self._values.rules.add(*options)

    def _other_member(self) -> str | None:
        """A rule for a property that has no name in the schema. Its key meets one pattern."""
        if self._listed is not None:
            return None
        values, options = self._values, []
        patterns = list(self._branch.names("patternProperties"))
        for pattern in [*patterns, *([None] if self._open else [])]:
            own = [] if pattern is None else [Node(pattern=pattern)]
            others = [each for each in patterns if each != pattern]
            value = values.rule(self._nodes(None, pattern))
            if not others and not self._taken:
                options.append([values.rule([*self._keys, *own, _STRING]), COLON, value])
                continue
            try:
                key = values.scalars.string(Branch([*self._keys, *own]), others, self._taken)
            except SchemaError:
                values.validator.check_time()
            else:
                options.append([key, COLON, value])
        return values.rules.add(*options) if options else None

    def _nodes(self, name: str | None, pattern: str | None = None) -> list[Node]:
        """The subschemas for the value of a named property, or of one that meets `pattern`."""
        nodes = [each for node in self._branch for each in self._under(node, name, pattern)]
        return nodes or self._branch.each("unevaluatedProperties")

    def _under(self, node: Node, name: str | None, pattern: str | None = None) -> list[Node]:
        if name is not None:
            own = self._values.validator.matching(node, name)
        else:
            patterns = node.get("patternProperties", {})
            own = [patterns[pattern]] if pattern in patterns else []
        return own or Branch([node]).each("additionalProperties")

    def _differ_from(self, rival: Branch) -> None:
        """Make sure that the object is not valid under `rival`, by the mildest means at hand."""
        values, named = self._values, self._named
        needed = rival.names("required")
        theirs = {
            name: nodes
            for name in named
            if (nodes := [n for node in rival for n in self._under(node, name)])
        }
        # A tag comes first, since readers such as pydantic want it even where it has a default.
        differing = [name for name, nodes in theirs.items() if self._apart(named[name], nodes)]
        tags = [name for name in differing if together(named[name]).has(["enum"])]
        tags = [name for name in tags if NOTHING not in theirs[name]]
        if self._required.intersection(tags or differing):
            return
        if tags:
            self._required.add(tags[0])
        elif absent := [name for name in needed if name not in self._required]:
            dropped = next((name for name in absent if name not in named), absent[-1])
            named.pop(dropped, None)
            self._taken.append(dropped)
        elif differing:
            self._required.add(differing[0])
        else:
            for name, nodes in theirs.items():
                narrower = [*named[name], values.branches.opposite(nodes[0])]
                if together(nodes[:1]).has(["enum", "pattern"]) and values.finite(narrower) != []:
                    named[name] = narrower
                    self._required.add(name)
                    return
            if not rival.has(_UNEXAMINED) and not theirs:
                raise SchemaError("not or oneOf rules out every object")

    def _apart(self, ours: list[Node], theirs: list[Node]) -> bool:
        """Whether it is plain that no value is valid under both."""
        both = together(ours + theirs)
        return not both.types() or (both.has(["enum"]) and not self._values.allowed(both))
