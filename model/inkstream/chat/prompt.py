"""A conversation as token ids. What a template cannot write for tools is written here."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from inkstream.chat.dialect import Dialect
from inkstream.chat.markers import Markers
from inkstream.chat.markup import CallMarkup
from inkstream.chat.messages import ChatOptions, Message, Tool, ToolCall
from inkstream.chat.order import stricter_orders
from inkstream.chat.template import ChatTemplate, Json
from inkstream.errors import RequestError

FEW_TOOLS = 3
REASONING_SWITCHES = ("enable_thinking", "thinking")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ
_TURN_SWITCHES = ("add_generation_prompt", "continue_final_message")
_CUT_HERE = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' word, which some templates know


def describe_tools(tools: list[Json], markup: CallMarkup) -> str:
    """Change no word without measuring: most wordings make SmolLM2 always call, or never."""
    functions = [tool["function"] for tool in tools]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    names = ", ".join(function["name"] for function in functions)
    example = markup.write([("tool_name", {"parameter": "value"})])
    call = f"If a tool does what the user asks, call it:\n{example}"
    answer = (
        f"If the question is one of general knowledge, or has nothing to do with {names}, "
        "answer it directly in plain text."
    )
    # The last rule weighs most, and a model is slow to call among few tools but eager among many.
    rules = f"{answer} {call}" if len(tools) <= FEW_TOOLS else f"{call}\n\n{answer}"
    return f"You have these tools:\n{listing}\n\n{rules}"


def with_turn_switches(options: ChatOptions) -> ChatOptions:
    """Clients also send two of the options as template variables, as transformers takes them."""
    variables = dict(options.chat_template_kwargs)
    moved = {name: variables.pop(name) for name in _TURN_SWITCHES if name in variables}
    for name, value in moved.items():
        if not isinstance(value, bool):
            raise RequestError(f"{name} must be true or false", "chat_template_kwargs")
    options = options.model_copy(update=moved | {"chat_template_kwargs": variables})
    if options.continue_final_message and options.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true",
            "continue_final_message",
        )
    return options


class PromptWriter:
    def __init__(self, template: ChatTemplate, dialect: Dialect, markers: Markers) -> None:
        self._template = template
        self._dialect = dialect
        self._markers = markers

    def write(self, messages: Sequence[Message], tools: list[Tool], options: ChatOptions) -> str:
        """The prompt's text, with everything that the caller wrote quoted."""
        dialect, variables = self._dialect, self._variables(options)
        turns = self._with_results([self._turn(message) for message in messages])
        if not dialect.takes_two_systems:
            leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
            if len(leading) > 1:
                content = "\n\n".join(turn["content"] for turn in leading)
                turns[: len(leading)] = [{"role": "system", "content": content}]
        listed = self._markers.quote([tool.model_dump(exclude_none=True) for tool in tools])
        if listed and dialect.lists_tools:
            variables["tools"] = listed
        elif listed:
            self._add_instructions(turns, describe_tools(listed, dialect.calls))
        if not options.continue_final_message:
            return self._render(turns, variables)
        if messages[-1].tool_calls:
            raise RequestError(
                "a message with tool_calls cannot be continued", "continue_final_message"
            )
        turns[-1]["content"] += _CUT_HERE
        text, found, after = self._render(turns, variables).rpartition(_CUT_HERE.strip())
        if not found:
            raise RequestError(
                "the model's chat template leaves out the last message, so it cannot be continued",
                "continue_final_message",
            )
        return text if after.startswith(" ") else text.rstrip()  # as the template trims

    def _render(self, turns: list[Json], variables: Json) -> str:
        try:
            return self._template.render(turns, variables)
        except RequestError as error:
            for order in stricter_orders(turns):
                with suppress(RequestError):
                    return self._template.render(order, variables)
            raise RequestError(self._markers.unquote(str(error)), error.param) from None

    def _variables(self, options: ChatOptions) -> Json:
        given = options.chat_template_kwargs
        # Clients send the reasoning switches to every model, and they ask nothing of the others.
        known = {*self._template.variables, *REASONING_SWITCHES} - {"messages", "tools"}
        if unknown := given.keys() - known:
            raise RequestError(
                f"the model's chat template has no switch {min(unknown)[:64]!a}",
                "chat_template_kwargs",
            )
        variables: Json = {}
        if effort := options.reasoning_effort:
            variables = dict.fromkeys(REASONING_SWITCHES, effort != "none")
            variables["reasoning_effort"] = effort
        opens = options.add_generation_prompt is not False and not options.continue_final_message
        return {**variables, **self._markers.quote(given), "add_generation_prompt": opens}

    def _turn(self, message: Message) -> Json:
        """A message as templates expect it."""
        quote, dialect = self._markers.quote, self._dialect
        text, reasoning = self._without_reasoning(message)
        turn: Json = {"role": "system" if message.role == "developer" else message.role}
        optional = {"name": message.name, "tool_call_id": message.tool_call_id}
        optional |= dict.fromkeys(_REASONING_KEYS, reasoning)
        turn |= quote({"content": text} | {key: value for key, value in optional.items() if value})
        calls = quote([_parsed(call) for call in message.tool_calls])
        if calls and dialect.writes_calls:
            return turn | {"tool_calls": calls}
        if calls:
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            turn["content"] += "\n" * bool(text) + dialect.calls.write(pairs)
        return turn

    def _without_reasoning(self, message: Message) -> tuple[str, str | None]:
        """Some clients replay reasoning inside the content, where its markers would be text."""
        markup, text = self._dialect.reasoning, message.text
        if markup and message.role == "assistant" and text.lstrip().startswith(markup.open):
            reasoning, closed, answer = text.lstrip()[len(markup.open) :].partition(markup.close)
            if closed:
                return answer.lstrip("\n"), reasoning.removeprefix(markup.label).strip("\n")
        return text, message.reasoning_content

    def _with_results(self, turns: list[Json]) -> list[Json]:
        """If the template knows no tools, each run of results becomes one user turn."""
        if self._dialect.writes_results:
            return turns
        merged: list[Json] = []
        for before, turn in zip([{}, *turns], turns, strict=False):
            if turn["role"] != "tool":
                merged.append(turn)
                continue
            result = self._dialect.calls.result.format(turn["content"])
            if before.get("role") == "tool":
                merged[-1]["content"] += f"\n{result}"
            else:
                merged.append({"role": "user", "content": result})
        return merged

    def _add_instructions(self, turns: list[Json], instructions: str) -> None:
        first = turns[0]
        if first["role"] == "system":
            first["content"] += f"\n\n{instructions}"
        elif self._dialect.takes_system:
            turns.insert(0, {"role": "system", "content": instructions})
        else:
            first["content"] = f"{instructions}\n\n{first['content']}"


def _parsed(call: ToolCall) -> Json:
    """A call with its arguments as an object, which is how templates take them."""
    name, arguments = call.function.name, _object(call.function.arguments.strip() or "{}")
    if arguments is None:
        raise RequestError(
            f"messages has a call of {name[:64]!a} whose arguments are not a JSON object",
            "messages",
        )
    return {"id": call.id, "type": call.type, "function": {"name": name, "arguments": arguments}}


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = from_json(text, allow_inf_nan=False)  # unlike json.loads, it bounds the depth
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None
