"""Lark for an array."""

from typing import Any

from inkstream.sampling.grammar.distinct import CAPTURE
from inkstream.sampling.grammar.schemas.branches import Branch
from inkstream.sampling.grammar.schemas.nodes import Node, SchemaError
from inkstream.sampling.grammar.schemas.rules import Production
from inkstream.sampling.grammar.schemas.scalars import LARGEST_COUNT
from inkstream.sampling.grammar.schemas.values import COMMA, Values

LARGEST_SET = 63  # llguidance remembers one bit for each member
LONGEST_CHAIN = 256  # of items that get a rule each


def array(values: Values, branch: Branch, rivals: list[Branch]) -> list[Production]:
    least, most = branch.counts("Items")
    # The first items are made to meet `contains`, and to tell the array from its rivals.
    leading: list[list[Node]] = []
    for node in branch:
        if "contains" in node:
            leading += [[node["contains"]]] * min(node.get("minContains", 1), LONGEST_CHAIN)
    if unlike := [values.branches.opposite(n) for rival in rivals for n in _at(rival, 0)[:1]]:
        leading[:1] = [unlike + (leading[0] if leading else [])]
    least = max(least, len(leading))
    prefix = max(map(len, branch.each("prefixItems")), default=0)
    if prefix and not branch.has(["items", "unevaluatedItems"]):  # a tuple, with nothing after it
        most = max(prefix, least) if most is None else min(most, max(prefix, least))
    if least > (LARGEST_COUNT if most is None else min(most, LARGEST_COUNT)):
        raise SchemaError("minItems or contains needs more items than maxItems or any answer holds")
    empty: list[Production] = [] if least else [['"["', '"]"']]
    if most == 0:
        return empty
    distinct = branch.has(["uniqueItems"])
    own = max(prefix, len(leading))
    members = values.finite(_at(branch, own)) if distinct and not own else None
    if members is not None and len(members) <= LARGEST_SET:
        if least > len(members):
            raise SchemaError("uniqueItems leaves fewer values than minItems")
        return empty + _set(values, members, least, most)

    def item(place: int) -> str:
        return values.rule(_at(branch, place) + (leading[place] if place < len(leading) else []))

    # Each rule of the chain is the items so far, which is what has to be captured.
    suffix = f'[capture="{CAPTURE}"]' if distinct else ""
    counted = (most or least) if distinct else 0
    length = min(max(own, min(counted, LONGEST_CHAIN), 1), most or LARGEST_COUNT)
    chain = [values.rules.add([item(0)], suffix=suffix)]
    for place in range(1, length):
        chain.append(values.rules.add([chain[-1], COMMA, item(place)], suffix=suffix))
    endings = [[name] for name in chain[max(least, 1) - 1 : -1]]
    if distinct and most is None and least <= length:
        longer = values.rules.add([chain[-1]], suffix=suffix)
        values.rules.productions[longer].append([longer, COMMA, item(length)])
        endings.append([longer])
    else:
        room = None if most is None else most - length
        endings.append([chain[-1], values.more(item(length), least - length, room)])
    return [*empty, ['"["', values.rules.add(*endings), '"]"']]


def _at(branch: Branch, place: int) -> list[Node]:
    """The subschemas for one item."""
    nodes = []
    for node in branch:
        if place < len(node.get("prefixItems", ())):
            nodes.append(node["prefixItems"][place])
        elif "items" in node:
            nodes.append(node["items"])
    return nodes or branch.each("unevaluatedItems")


def _set(values: Values, members: list[Any], least: int, most: int | None) -> list[Production]:
    """Each member at most once and in any order, by a rule whose parameter has a bit for each."""
    rules = values.rules
    rest = rules.add([f'"" %if bit_count_ge(_, {least})'], suffix="::_")
    room = f"bit_count_lt(_, {min(most or LARGEST_SET, LARGEST_SET)})"
    first = []
    for bit, member in enumerate(members):
        item = rules.add(*values.scalars.listed([member]))
        first.append([item, f"{rest}::{1 << bit:#x}"])
        rules.productions[rest].append(
            [COMMA, item, f"{rest}::set_bit({bit})", f"%if and(bit_clear({bit}), {room})"]
        )
    return [['"["', rules.add(*first), '"]"']]
