"""Reasoning is set apart, constraints wait for its end, and logprobs cover the text alone."""

import pytest

from inkstream.chat.turn import Chat
from tests.chat.families import SPELLINGS, Speaker, tool
from tests.support.chat import ForbiddenError, chat_model, chat_tokenizer

THOUGHTS = {
    "JSON in tags": "<think>\nSo, </thin\nk.\n</think>\n\n",
    "XML": "So, </thin\nk.\n</think>\n\n",  # its template opens the block
    "Gemma 4": "<|channel>thought\nSo, </thin\nk.\n<channel|>",
}
families = pytest.mark.parametrize("family", THOUGHTS)
spellings = pytest.mark.parametrize("spelling", SPELLINGS)


@families
@spellings
def test_reasoning_is_set_apart_and_counted(speakers, family, spelling):
    speaker = speakers(family, spelling)
    reply = speaker.say(f"{THOUGHTS[family]}Yes.<|im_end|>")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("So, </thin\nk.", "Yes.", "eos")
    opening = len(speaker.chat.dialect.reasoning.open) if spelling == "text" else 0
    thought = len(speaker.encode(THOUGHTS[family].rstrip()))
    assert thought - opening <= reply.usage.reasoning_tokens <= thought


@families
def test_reasoning_that_is_cut_off_is_not_text(speakers, family):
    reply = speakers(family).say(THOUGHTS[family].partition("\nk.")[0])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("So, </thin", "", "length")


@families
@spellings
@pytest.mark.parametrize("form", [{"json_schema": {"type": "boolean"}}, {"regex": "true|no"}])
def test_a_constraint_applies_after_the_reasoning(speakers, family, spelling, form):
    speaker, thought = speakers(family, spelling), THOUGHTS[family]
    reply = speaker.say(f"{thought}true<|im_end|>", form)
    assert (reply.reasoning, reply.text) == ("So, </thin\nk.", "true")
    for wrong in (f"{thought}Yes", f"{thought}<think>", thought.partition(",")[0] + "<|im_end|>"):
        with pytest.raises(ForbiddenError):
            speaker.say(wrong, form)


@families
@spellings
@pytest.mark.parametrize("form", [{}, {"regex": "Yes"}])
def test_reasoning_is_closed_when_its_budget_is_spent(speakers, family, spelling, form):
    speaker = speakers(family, spelling)
    begun, close = THOUGHTS[family].partition(",")[0], speaker.chat.dialect.reasoning.close
    budget = len(speaker.encode(begun))
    reply = speaker.say(f"{begun}\n{close}Yes<|im_end|>", form, reasoning_budget=budget)
    assert (reply.reasoning, reply.text) == ("So", "Yes")
    with pytest.raises(ForbiddenError, match=f"token {budget} "):
        speaker.say(f"{begun}, and", form, reasoning_budget=budget)
    for larger in range(budget + 2, budget + 12):  # the model's own marker is not interrupted
        reply = speaker.say(f"{begun},\n{close}Yes<|im_end|>", form, reasoning_budget=larger)
        assert (reply.reasoning, reply.text) == ("So,", "Yes")


@spellings
def test_a_model_may_answer_without_reasoning(speakers, spelling):
    speaker = speakers("JSON in tags", spelling)
    assert speaker.say("true<|im_end|>", {"json_schema": {"type": "boolean"}}).text == "true"
    reply = speaker.say("Write <think>first")
    shown = "Write first" if spelling == "special" else "Write <think>first"
    assert (reply.reasoning, reply.text) == (None, shown)


@spellings
def test_a_call_that_is_only_thought_of_is_no_call(speakers, spelling):
    reply = speakers("XML", spelling).say("<tool_call>?</think>No.", tools=[tool("f")])
    assert (reply.text, reply.tool_calls) == ("No.", [])


@pytest.mark.parametrize("family", ["JSON in tags", "XML"])
def test_an_effort_of_none_turns_reasoning_off(speakers, family):
    speaker = speakers(family)
    prompt = speaker.turn(reasoning_effort="none").prompt
    assert speaker.model.tokenizer.decode(prompt).endswith("assistant: <think>\n\n</think>\n\n")
    assert speaker.say("Yes.", reasoning_effort="none").text == "Yes."


def test_reasoning_replayed_inside_the_content_is_reasoning(speakers):
    speaker = speakers("JSON in tags")
    inside = speaker.rendering({"role": "assistant", "content": "<think>\nSo.\n</think>\n\nYes."})
    assert inside == speaker.rendering({"role": "assistant", "content": "Yes.", "reasoning": "So."})


@pytest.mark.parametrize(
    ("ending", "stop", "text"),
    [
        ([".\n", "<tool_call>"], None, "Où."),
        ([".\n", "<|im_end|>"], None, "Où.\n"),
        ([".\n", "x"], "\nx", "Où."),
    ],
)
def test_logprobs_join_up_to_the_text(speakers, ending, stop, text):
    speaker = speakers("XML", "added", ("\n\nO", ".\n"))
    tokenizer = speaker.model.tokenizer
    by_text = {tokenizer.piece(token): token for token in range(tokenizer.size)}
    ids = [*speaker.encode("Hm</think>"), by_text["\n\nO"], *speaker.encode("ù<s>")]
    ids += [by_text[piece] for piece in ending]
    reply = speaker.say(ids, {"logprobs": 1, "stop": stop}, tools=[tool("f")])
    assert reply.text == "".join(token.text for token in reply.logprobs) == text
    assert [token.data for token in reply.logprobs] == [b"O", b"\xc3", b"\xb9", text[2:].encode()]
    assert all(token.logprob < 0 and len(token.top_logprobs) == 1 for token in reply.logprobs)


def test_the_space_that_sentencepiece_adds_is_dropped():
    tokenizer = chat_tokenizer("metaspace")
    with chat_model(tokenizer) as model:
        speaker = Speaker(Chat(tokenizer), model)
        assert speaker.say("Yes").text == "Yes"
        assert speaker.say("Yes", continue_final_message=True).text == " Yes"
