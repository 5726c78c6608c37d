"""The logprobs of a reply's text, which is one stretch of everything that was generated."""

from collections import deque

from inkstream.chat.replies import ScoredToken
from inkstream.results import Token
from inkstream.text.tokenizer import Tokenizer


class Scores:
    """Positions count the characters that are parsed. `texts` turns their symbols into text."""

    def __init__(self, tokenizer: Tokenizer, texts: dict[int, str]) -> None:
        self._tokenizer = tokenizer
        self._texts = texts
        self._tokens: deque[tuple[Token, int, str]] = deque()  # with its position and its text
        self._length = 0
        self._start: int | None = None
        self._end = 0

    def add(self, token: Token, text: str) -> None:
        self._tokens.append((token, self._length, text))
        self.skip(text)

    def skip(self, text: str) -> None:
        self._length += len(text)

    def extend(self, start: int, end: int) -> list[ScoredToken]:
        """Note more of the text, and give the tokens that now lie wholly before its end."""
        self._start, self._end = start if self._start is None else self._start, end
        return self._take(whole=True)

    def rest(self) -> list[ScoredToken]:
        """The token in which the text ends, if it ends inside one."""
        return self._take(whole=False)

    def _take(self, whole: bool) -> list[ScoredToken]:
        scored, start, end = [], self._start or 0, self._end
        while self._tokens:
            token, position, text = self._tokens[0]
            if position >= end or (whole and position + len(text) > end):
                break
            self._tokens.popleft()
            if position < start and position + len(text) <= start:
                continue
            first, last = max(0, start - position), end - position
            parts = text[:first], text[first:last], text[last:]
            before, share, after = (part.translate(self._texts) for part in parts)
            data = self._tokenizer.token_bytes(token.id).removeprefix(before.encode())
            data = data.rpartition(after.encode())[0] if after else data
            alternatives = token.top_logprobs or []
            scored.append(ScoredToken(token.id, share, data, token.logprob or 0.0, alternatives))
        return scored
