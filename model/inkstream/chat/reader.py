"""From one sequence's tokens to deltas, and to the reply that they add up to."""

from inkstream.chat.replies import ChatUsage, Delta, Reply, TextDelta
from inkstream.results import Completion, Token


class Reader:
    def __init__(self, trim_space: bool) -> None:
        self._trim_space = trim_space
        self._text: list[str] = []
        self._read = 0

    def feed(self, token: Token) -> list[Delta]:
        self._read += 1
        text = token.text
        if text and self._trim_space:
            text, self._trim_space = text.removeprefix(" "), False
        self._text.append(text)
        return [TextDelta(text)] if text else []

    def finish(self, completion: Completion) -> tuple[list[Delta], Reply]:
        """The last deltas, and the reply. Tokens that were not fed are read first."""
        deltas = [delta for token in completion.tokens[self._read :] for delta in self.feed(token)]
        counts = completion.usage
        usage = ChatUsage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens, 0)
        text = "".join(self._text)
        return deltas, Reply(text, None, [], completion.finish_reason, completion.seed, usage)
