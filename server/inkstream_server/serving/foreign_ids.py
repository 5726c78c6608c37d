"""Notices the token ids of another tokenizer, which some clients send to be embedded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from inkstream.errors import RequestError
from inkstream.language_model import Prompt
from inkstream.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ADVICE = (
    "The ids may be another tokenizer's, so send text. "
    "In LangChain, set check_embedding_ctx_length=False"
)


class ForeignIds:
    """Ids that lack the model's special tokens are suspect, but a caller may mean them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._warned = False

    @contextmanager
    def advising(self, texts: Sequence[Prompt]) -> Iterator[None]:
        """If the texts are suspect, a refusal of them gains advice, or else the log does, once."""
        ids = texts[0]
        suspect = isinstance(ids, list) and not set(self._tokenizer.encode("")).issubset(ids)
        try:
            yield
        except RequestError as error:
            if suspect and error.param == "input":
                raise type(error)(f"{error}. {ADVICE}", "input") from None
            raise
        if suspect and not self._warned:
            self._warned = True
            logger.warning("Ids were embedded without the model's special tokens. %s", ADVICE)
