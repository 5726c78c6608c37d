"""A model's prompts for any workload, as token ids, so that every server reads the same ones."""

from collections.abc import Mapping
from functools import cached_property

from inkstream.chat.messages import ChatOptions, conversation
from inkstream.chat.turn import Chat
from inkstream.options import GenerateOptions
from inkstream.text.tokenizer import Tokenizer
from inkstream_cli.benchmarking.questions import QUESTIONS
from inkstream_cli.benchmarking.workloads import QUESTION, Workload


class Prompter:
    def __init__(self, tokenizer: Tokenizer, corpus: str) -> None:
        self._tokenizer = tokenizer
        self.text = tokenizer.encode(corpus, add_special_tokens=False)

    def possible(self, workloads: Mapping[str, Workload]) -> dict[str, Workload]:
        """Questions need a chat template."""
        chats = self._tokenizer.chat_template is not None
        return {
            name: each
            for name, each in workloads.items()
            if chats or each.prompt_tokens != QUESTION
        }

    def prompts(self, workload: Workload, run: int) -> list[list[int]]:
        """The same for the same `run`, and fresh for the next."""
        if workload.prompt_tokens != QUESTION:
            return workload.prompts(self.text, seed=f"{workload} {run}")
        places = range(run * workload.requests, (run + 1) * workload.requests)
        return [self.ask(QUESTIONS[place % len(QUESTIONS)]) for place in places]

    def ask(self, question: str) -> list[int]:
        return self._chat.prepare(conversation(question), ChatOptions(), GenerateOptions()).prompt

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._tokenizer)
