"""A schema of any draft as a graph in the terms of draft 2020-12, with no references left."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT3, DRAFT4, DRAFT6, DRAFT7, DRAFT202012, specification_with

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class SchemaError(Exception):
    """Why a schema cannot be used."""


class TooComplexError(SchemaError):
    """Unlike other faults, this one is not avoided by leaving a value out."""


class Node(dict[str, Any]):
    """The keywords of one subschema that decide validity. A graph may loop, so each is unique."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return "a schema"


ANYTHING = Node()
NOTHING = Node(enum=[])

_ONE_SCHEMA = {"not", "if", "then", "else", "items", "contains", "propertyNames"}
_ONE_SCHEMA |= {"additionalProperties", "unevaluatedProperties", "unevaluatedItems"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_COUNTS = {
    end + name for end in ("min", "max") for name in ("Length", "Items", "Properties", "Contains")
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def read_schema(schema: dict[str, Any], check_time: Callable[[], None]) -> Node:
    """The root of the graph. References resolve within `schema`, and nothing is fetched."""
    reader = _Reader(schema)
    while reader.unread:
        check_time()
        reader.read(*reader.unread.pop())
    try:
        TopologicalSorter({node: _in_place(node) for node in reader.nodes.values()}).prepare()
    except CycleError:
        raise SchemaError("a $ref leads back to itself, so no value can be checked") from None
    for node in reader.nodes.values():
        check_time()
        _join_listed_options(node)
    return reader.root


class _Reader:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        if self._draft is DRAFT3:
            raise SchemaError("$schema names draft 3, and the oldest that is known is draft 4")
        self.nodes: dict[int, Node] = {}
        self._schemas: list[object] = []  # kept alive, so that no id is used twice
        self.unread: list[tuple[Node, dict[str, Any], Any]] = []
        registry: Registry[Any] = Registry().with_resource("", self._draft.create_resource(schema))
        with suppress(AttributeError, TypeError, ValueError):  # pointers work without the index
            registry = registry.crawl()
        self.root = self._node("the root", schema, registry.resolver())

    def read(self, node: Node, schema: dict[str, Any], resolver: Any) -> None:
        if "$ref" in schema and self._draft in (DRAFT4, DRAFT6, DRAFT7):
            schema = {"$ref": schema["$ref"]}  # these drafts ignore what stands beside it
        for keyword, value in _modern(schema):
            if keyword in _REFERENCES:
                keyword, value = "allOf", [self._target(keyword, value, resolver)]
            elif keyword in _ONE_SCHEMA:
                value = self._node(keyword, value, resolver)
            elif keyword in _SCHEMA_LISTS:
                _expect(isinstance(value, list), keyword, "a list of schemas", value)
                value = [self._node(keyword, each, resolver) for each in value]
            elif keyword in _SCHEMA_MAPS:
                _expect(isinstance(value, dict), keyword, "an object of schemas", value)
                value = {name: self._node(keyword, each, resolver) for name, each in value.items()}
            elif (value := _assertion(keyword, value)) is None:
                continue
            if keyword in node and keyword != "allOf":  # such as const beside enum
                extra = Node({keyword: value})
                keyword, value, self.nodes[id(extra)] = "allOf", [extra], extra
            node[keyword] = node[keyword] + value if keyword in node else value

    def _node(self, keyword: str, schema: object, resolver: Any, entered: bool = False) -> Node:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        _expect(isinstance(schema, dict), keyword, "made of schemas", schema)
        assert isinstance(schema, dict)
        if id(schema) not in self.nodes:
            if not entered:
                with suppress(AttributeError, TypeError, ValueError):  # an id that is no URI
                    resolver = resolver.in_subresource(self._draft.create_resource(schema))
            self.nodes[id(schema)] = Node()
            self._schemas.append(schema)
            self.unread.append((self.nodes[id(schema)], schema, resolver))
        return self.nodes[id(schema)]

    def _target(self, keyword: str, reference: object, resolver: Any) -> Node:
        try:
            found = resolver.lookup(reference)
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):
            raise SchemaError(
                f"{keyword} {quoted(reference)} points to nothing within the schema"
            ) from None
        return self._node(keyword, found.contents, found.resolver, entered=True)


def quoted(value: object) -> str:
    """The start of a value, for a message."""
    return json.dumps(value, ensure_ascii=False)[:100]


def comparable(value: Any) -> object:
    """Equal for values that are equal in JSON, where 1 is 1.0 and is not true."""
    if isinstance(value, dict):
        return frozenset((name, comparable(each)) for name, each in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return str(value).encode() if isinstance(value, bool) else value


def _join_listed_options(node: Node) -> None:
    """Make one `enum` of options that only list values, which is how values are given titles.

    As branches, each would be checked against all the others.
    """
    is_type = Draft202012Validator.TYPE_CHECKER.is_type
    for keyword in ("oneOf", "anyOf"):
        options = node.get(keyword, ())
        listed = all(option.keys() - {"type"} == {"enum"} for option in options)
        if not options or not listed or "enum" in node:
            continue
        fits: dict[object, list[Any]] = {}  # a value, once for each option that it fits
        for option in node.pop(keyword):
            for key, value in {comparable(each): each for each in option["enum"]}.items():
                if any(is_type(value, kind) for kind in option.get("type", TYPES)):
                    fits.setdefault(key, []).append(value)
        node["enum"] = [each[0] for each in fits.values() if keyword == "anyOf" or len(each) == 1]


def _modern(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keywords of `schema`, with one spelling for each meaning."""
    for keyword, value in schema.items():
        if keyword == "const":
            yield "enum", [value]
        elif keyword == "items" and isinstance(value, list):
            yield "prefixItems", value
            yield "items", schema.get("additionalItems", True)
        elif keyword in ("dependencies", "dependentRequired") and isinstance(value, dict):
            for name, needs in value.items():
                needs = {"required": needs} if isinstance(needs, list) else needs
                yield "dependentSchemas", {name: needs}
        elif keyword.startswith("exclusiveM") and isinstance(value, bool):
            if value and (bound := keyword.removeprefix("exclusive").lower()) in schema:
                yield keyword, schema[bound]
        elif keyword != "required" or not isinstance(value, bool):  # a habit from draft 3
            yield keyword, value


def _assertion(keyword: str, value: Any) -> Any:
    """The checked value of a keyword that holds no schema. None for an annotation."""
    number = type(value) in (int, float)
    if keyword == "type":
        value = value if isinstance(value, list) else [value]
        _expect(all(name in TYPES for name in value), keyword, "one of JSON's types", value)
    elif keyword in _COUNTS:
        _expect(number and value >= 0 and value % 1 == 0, keyword, "a count", value)
        return int(value)
    elif keyword in _BOUNDS:
        _expect(number, keyword, "a number", value)
    elif keyword == "multipleOf":
        _expect(number and value > 0, keyword, "a number above 0", value)
    elif keyword == "required":
        names = isinstance(value, list) and all(isinstance(name, str) for name in value)
        _expect(names, keyword, "a list of names", value)
    elif keyword == "enum":
        _expect(isinstance(value, list), keyword, "a list", value)
    elif keyword == "pattern":
        _expect(isinstance(value, str), keyword, "a string", value)
    elif (keyword, type(value)) != ("format", str) and (keyword, value) != ("uniqueItems", True):
        return None
    return value


def _expect(holds: bool, keyword: str, kind: str, value: object) -> None:
    if not holds:
        raise SchemaError(f"{keyword} must be {kind}, not {quoted(value)}")


def _in_place(node: Node) -> list[Node]:
    """The subschemas that apply to the very value that `node` applies to."""
    listed = [each for keyword in ("allOf", "anyOf", "oneOf") for each in node.get(keyword, ())]
    single = [node[keyword] for keyword in ("not", "if", "then", "else") if keyword in node]
    return [*listed, *single, *node.get("dependentSchemas", {}).values()]
