"""Many templates insist on an order of turns that clients do not keep.

Qwen3.5's refuses a system message after the first. Gemma's and Mistral's refuse two user turns in
a row, which agents send whenever they add a note to a question or to a tool's result.
"""

from collections.abc import Iterator

from inkstream.chat.template import Json


def stricter_orders(turns: list[Json]) -> Iterator[list[Json]]:
    """The same words in ever stricter orders, for a template that refuses `turns`."""
    late_systems_as_users = [
        turn | {"role": "user"} if index and turn["role"] == "system" else turn
        for index, turn in enumerate(turns)
    ]
    alternating = _joined(late_systems_as_users, {("user", "user"), ("assistant", "assistant")})
    for order in (late_systems_as_users, alternating, _joined(alternating, {("tool", "user")})):
        if order != turns:
            yield (turns := order)


def _joined(turns: list[Json], neighbours: set[tuple[str, str]]) -> list[Json]:
    """Each pair of turns with these roles becomes one turn, in the first one's role."""
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        if (last["role"], turn["role"]) in neighbours and "tool_calls" not in last:
            content = "\n\n".join(filter(None, [last["content"], turn["content"]]))
            joined[-1] = turn | last | {"content": content}
        else:
            joined.append(turn)
    return joined
