"""`Chat`: the one way from a conversation to a prompt, a constraint and a reader."""

import hashlib
from array import array
from collections.abc import Sequence

from inkstream.chat.dialect import Dialect
from inkstream.chat.markers import Markers
from inkstream.chat.messages import ChatOptions, Message, NamedTool
from inkstream.chat.plan import Plan, PlanKey, Planner, Reasoning
from inkstream.chat.prompt import PromptWriter, with_turn_switches
from inkstream.chat.reader import Reader
from inkstream.chat.template import ChatTemplate
from inkstream.errors import RequestError
from inkstream.lengths import Lengths
from inkstream.options import GenerateOptions
from inkstream.text.tokenizer import Tokenizer


class Turn:
    """Submit `prompt` with `constraint`, and read each sequence with a `reader` of its own."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], plan: Plan, used_ids: str, scored: bool
    ) -> None:
        self.prompt = prompt
        self.constraint = plan.constraint
        """None leaves any schema or regex of the options to the engine."""
        self._tokenizer = tokenizer
        self._plan = plan
        self._scored = scored
        # The ids of calls come from this, so they differ between turns and repeat in a replay.
        history = array("i", prompt).tobytes() + used_ids.encode(errors="replace")
        self._identity = hashlib.blake2b(history).digest()

    def reader(self, choice: int = 0) -> Reader:
        return Reader(self._tokenizer, self._plan, self._identity + b"%d" % choice, self._scored)


class Chat:
    """Any number of threads may prepare turns at once.

    A `template` takes the place of the model's own. Given the engine's `lengths`, a text that could
    never fit is refused without being encoded.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, lengths: Lengths | None = None
    ) -> None:
        if (source := template or tokenizer.chat_template) is None:
            raise RequestError(
                "this model has no chat template, so it can only continue a prompt", "messages"
            )
        self._tokenizer = tokenizer
        self._lengths = lengths
        self._for_tools: Chat | None = None
        if tokenizer.tool_template and not template:
            self._for_tools = Chat(tokenizer, tokenizer.tool_template, lengths)
        compiled = ChatTemplate(source, tokenizer.named_tokens)
        self.dialect = Dialect(compiled, tokenizer)
        self._markers = Markers(tokenizer, self.dialect.markup)
        self._writer = PromptWriter(compiled, self.dialect, self._markers)
        self._planner = Planner(tokenizer, self.dialect)
        first = tokenizer.encode("a", add_special_tokens=False)[:1]
        self._adds_space = any(tokenizer.piece(token).startswith(" ") for token in first)

    def prepare(
        self, messages: Sequence[Message], chat_options: ChatOptions, options: GenerateOptions
    ) -> Turn:
        """This renders, encodes and compiles, so keep it off an event loop."""
        chat_options = with_turn_switches(chat_options)
        choice, continues = chat_options.tool_choice, chat_options.continue_final_message
        tools = [] if choice == "none" else chat_options.tools
        if tools and self._for_tools:
            return self._for_tools.prepare(messages, chat_options, options)
        text, reasoning = self._settle_reasoning(
            self._writer.write(messages, tools, chat_options), messages[-1], chat_options
        )
        if self._lengths:
            self._lengths.check_text(len(self._markers.unquote(text)), self._tokenizer, options)
        prompt = self._markers.encode(text)
        named = choice.function.name if isinstance(choice, NamedTool) else None
        key = PlanKey.model_construct(
            functions=[tool.function for tool in tools if named in (None, tool.function.name)],
            must_call=choice not in ("auto", "none"),
            parallel=chat_options.parallel_tool_calls and not named,
            json_schema=options.json_schema,
            regex=options.regex,
            ignore_eos=options.ignore_eos,
            skip_special_tokens=options.skip_special_tokens,
            reasoning=reasoning,
            # Under a regex, or inside a message, a leading space is meant.
            trim_space=self._adds_space and options.regex is None and not continues,
        )
        used_ids = " ".join(call.id for message in messages for call in message.tool_calls)
        plan = self._planner.with_budget(self._planner.plan(key), chat_options.reasoning_budget)
        return Turn(self._tokenizer, prompt, plan, used_ids, options.logprobs is not None)

    def _settle_reasoning(
        self, text: str, last: Message, options: ChatOptions
    ) -> tuple[str, Reasoning]:
        """Where the prompt leaves the reasoning. If it is open but not wanted, it is closed."""
        markup, ending = self.dialect.reasoning, text.rstrip()
        if not markup or ending.endswith(markup.close):
            return text, Reasoning.OFF
        if options.continue_final_message and last.text:
            return text, Reasoning.OFF
        if not ending.removesuffix(markup.label).endswith(markup.open):
            return text, Reasoning.POSSIBLE
        if options.reasoning_effort == "none":
            return f"{text}\n{markup.close}\n\n", Reasoning.OFF
        return text, Reasoning.OPEN
