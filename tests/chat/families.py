"""A small template for each family's markup, and a model that writes what a test tells it to."""

from dataclasses import dataclass

from inkstream import GenerateOptions
from inkstream.chat.messages import ChatOptions, conversation
from inkstream.chat.replies import ArgumentsDelta, CallStart, ReasoningDelta, TextDelta
from inkstream.chat.turn import Chat
from tests.support.chat import CHAT_ML, Script, chat_model, marked_tokenizer


def _template(calls, thought="", opening="", macros=""):
    """ChatML around a family's way of writing the calls `m.tool_calls`."""
    return (
        macros + "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}: "
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: " + opening + "{% endif %}"
    )


_EACH = "{% for c in m.tool_calls | map(attribute='function') %}"
_NEW_LINE = "{{ '\\n' if m.content or not loop.first else '' }}"
_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_BRACES = """{% macro value(v) %}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}
{{- ',' * (not loop.last) }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

FAMILIES = {
    "JSON in tags": (
        _template(
            _EACH + _NEW_LINE + "<tool_call>\n{{ c | tojson }}\n</tool_call>{% endfor %}",
            _THOUGHT,
            _NO_THOUGHT,
        ),
        _TAGS,
    ),
    "Llama 3": (
        _template(_EACH + "{{ {'name': c.name, 'parameters': c.arguments} | tojson }}{% endfor %}"),
        (),
    ),
    "XML": (
        _template(
            _EACH + _NEW_LINE + "<tool_call>\n<function={{ c.name }}>\n"
            "{% for k, v in c.arguments.items() %}<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>{% endfor %}",
            _THOUGHT,
            "<think>\n",
        ),
        _TAGS,
    ),
    "LFM2": (
        _template(
            "<|tool_call_start|>[" + _EACH + "{{ c.name }}({% for k, v in c.arguments.items() %}"
            "{{ k }}={{ v | tojson if v is string or v is mapping else v }}"
            "{{ ', ' * (not loop.last) }}{% endfor %}){{ ', ' * (not loop.last) }}{% endfor %}"
            "]<|tool_call_end|>"
        ),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "Gemma 4": (
        _template(
            _EACH + "<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>{% endfor %}",
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            macros=_BRACES,
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "Ministral 3": (
        _template(_EACH + "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}"),
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "generic": (CHAT_ML, ()),
}
SPELLINGS = ("special", "added", "text")


def tool(name, required=(), /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": parameters},
    }


def call(name, **arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class Speaker:
    """A real engine, so that stop strings and special tokens behave as they do in service."""

    chat: Chat
    model: object

    @classmethod
    def of(cls, template, markers=(), spelling="added", pieces=()):
        marked = {} if spelling == "text" else {spelling: markers}
        tokenizer = marked_tokenizer(template, pieces=pieces, **marked)
        return cls(Chat(tokenizer), chat_model(tokenizer))

    def turn(self, messages="Hello", options=None, **fields):
        options = options or GenerateOptions()
        return self.chat.prepare(conversation(messages), ChatOptions(**fields), options)

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def rendering(self, message, **fields):
        """The ids that follow the prompt once `message` is in the history, to the end token."""
        question = {"role": "user", "content": "Hello"}
        before = self.turn([question], **fields).prompt
        after = self.turn([question, message], add_generation_prompt=False, **fields).prompt
        assert after[: len(before)] == before
        ids = after[len(before) :]
        return ids[: ids.index(self.model.tokenizer.end_tokens[0]) + 1]

    def say(self, script, options=None, **fields):
        """The reply to a model that writes `script`: text, or ids."""
        ids = self.encode(script) if isinstance(script, str) else script
        options = GenerateOptions(max_new_tokens=len(ids), **(options or {}))
        turn = self.turn(options=options, **fields)
        self.script = Script(ids, self.model.tokenizer.size, turn.constraint)
        return self.run(turn, options, self.script)

    def run(self, turn, options, constraint):
        completion = self.model.engine.submit([0], options, constraint=constraint).result()
        reader = turn.reader()
        self.deltas = [delta for token in completion.tokens for delta in reader.feed(token)]
        last, reply = reader.finish(completion)
        self.deltas += last
        assert turn.reader().finish(completion)[1] == reply
        _assert_adds_up(self.deltas, reply)
        return reply


def _assert_adds_up(deltas, reply):
    def joined(kind, index=None):
        of_kind = [d for d in deltas if isinstance(d, kind) and getattr(d, "index", None) == index]
        return "".join(delta.text for delta in of_kind)

    assert (joined(TextDelta), joined(ReasoningDelta)) == (reply.text, reply.reasoning or "")
    starts = [delta for delta in deltas if isinstance(delta, CallStart)]
    assert [(s.id, s.name, joined(ArgumentsDelta, s.index)) for s in starts] == [
        (c.id, c.function.name, c.function.arguments) for c in reply.tool_calls
    ]
    ranks = [{ReasoningDelta: 0, TextDelta: 1}.get(type(delta), 2) for delta in deltas]
    assert ranks == sorted(ranks)
