"""A tool's schema, cut into the parts that a notation other than JSON can write.

A value whose schema has a keyword that the notation's grammar cannot enforce, such as `pattern`,
stays `AsJson` and is written as JSON. So a call is held to its whole schema in every notation.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from inkstream.chat.markup import Notation
from inkstream.chat.template import Json

MAX_PARTS = 256
MAX_DEPTH = 8
MAX_REFERRING_PARTS = 16  # each carries a copy of the definitions

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_BARE_KEY = re.compile(r"[^\W\d][\w.-]*")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class AnyString:
    pass


@dataclass(frozen=True)
class Constant:
    value: str | float | bool | None


@dataclass(frozen=True)
class AsJson:
    schema: Json


@dataclass(frozen=True)
class Array:
    item: "Shape"


@dataclass(frozen=True)
class Object:
    members: dict[str, "Shape"]
    required: frozenset[str]


Shape = list[AnyString | Constant | AsJson | Array | Object]
"""The forms that a value may take."""


class _TooLargeError(Exception):
    pass


def arguments_shape(schema: Json, notation: Notation | None) -> Object | None:
    """None if the arguments have to be one JSON object."""
    if notation is None or _OTHER_REFERENCE.search(json.dumps(schema)):
        return None
    try:
        return _Cutter(schema, notation).object(schema, depth=0)
    except _TooLargeError:
        return None


def _keywords(schema: Json) -> set[str]:
    return schema.keys() - _ANNOTATIONS - set(_DEFINITIONS)


class _Cutter:
    def __init__(self, root: Json, notation: Notation) -> None:
        self._definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        self._targets = {
            f"#/{key}/{name}": target
            for key, group in self._definitions.items()
            if isinstance(group, dict)
            for name, target in group.items()
        }
        self._notation = notation
        self._parts = self._referring_parts = 0

    def object(self, schema: Json, depth: int) -> Object | None:
        members, required = schema.get("properties"), schema.get("required", [])
        if not (
            _keywords(schema) <= _OBJECT_KEYWORDS
            and isinstance(members, dict)
            and isinstance(required, list)
            and not schema.get("additionalProperties")
            and all(isinstance(key, str) and key in members for key in required)
            and all(_BARE_KEY.fullmatch(key) and members[key] is not False for key in members)
        ):
            return None
        keys = sorted(members, key=str.lower) if self._notation.sorts_keys else members
        return Object({key: self._value(members[key], depth) for key in keys}, frozenset(required))

    def _value(self, schema: Any, depth: int) -> Shape:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise _TooLargeError
        if not isinstance(schema, dict):
            return [AsJson({} if schema is True else {"allOf": [schema]})]
        shape = self._forms(schema, depth + 1) if depth < MAX_DEPTH else None
        # A bare string could not be told from JSON beside it.
        kinds = {type(form) for form in shape or ()}
        if shape and not (self._notation.strings == "bare" and {AnyString, AsJson} <= kinds):
            return shape
        if '"$ref"' not in json.dumps(schema):
            return [AsJson(schema)]
        self._referring_parts += 1
        if self._referring_parts > MAX_REFERRING_PARTS:
            raise _TooLargeError
        return [AsJson(schema | self._definitions)]

    def _forms(self, schema: Json, depth: int) -> Shape | None:
        keywords, kind, nests = _keywords(schema), schema.get("type"), self._notation.nests
        if keywords == {"$ref"} and (target := self._targets.get(str(schema["$ref"]))):
            return self._value(target, depth)
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return [form for each in schema["anyOf"] for form in self._value(each, depth)]
        if isinstance(kind, list) and keywords == {"type"}:
            return [form for each in kind for form in self._value({"type": each}, depth)]
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = schema.get("enum", [schema.get("const")])
            if isinstance(values, list) and all(_is_plain(value, kind) for value in values):
                return [Constant(value) for value in values]
        if keywords == {"type"} and kind == "string":
            return [AnyString()]
        if keywords == {"type"} and kind in ("boolean", "null"):
            return [Constant(None)] if kind == "null" else [Constant(True), Constant(False)]
        if kind == "array" and kind in nests and keywords == {"type", "items"}:
            return [Array(self._value(schema["items"], depth))] if schema["items"] else None
        if kind == "object" and kind in nests and (found := self.object(schema, depth)):
            return [found]
        return None


def _is_plain(value: object, kind: object) -> bool:
    """Whether a constant has the schema's type, and needs no escape in any notation."""
    if isinstance(value, str):
        fits = kind is None or "string" in (kind if isinstance(kind, list) else [kind])
        return fits and value.isprintable() and not re.search(r"""["'\\<]""", value)
    return value is None and (kind is None or (isinstance(kind, list) and "null" in kind))
