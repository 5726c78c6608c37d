"""POST /v1/completions, which with `echo` and `logprobs` also scores its prompts."""

from collections.abc import Sequence
from itertools import accumulate

from fastapi import APIRouter, Request, Response

from inkstream.language_model import Prompt
from inkstream.options import GenerateOptions
from inkstream.results import Completion, Token
from inkstream.text.stream import TextStream
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.bodies import Fields
from inkstream_server.api.openai.answers import Envelope
from inkstream_server.api.openai.batches import Prompts, as_batch
from inkstream_server.api.openai.requests import GenerationBody
from inkstream_server.api.streaming import MAY_STREAM, Events, EventStream
from inkstream_server.http.errors import spell_params
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.generation_job import EncodedPrompt
from inkstream_server.serving.workers import off_loop

router = APIRouter()


class CompletionBody(GenerationBody):
    prompt: Prompts
    """Text, a list of token ids, or a list of either."""
    echo: bool = False
    """Begin each answer with its prompt. With logprobs, score the prompt's tokens too."""


@router.post("/completions", responses=MAY_STREAM)
async def complete(body: CompletionBody, request: Request, models: Models) -> Response:
    """Continue or score prompts, as OpenAI's completions do."""
    service = models.choose(request, body.model, "generate")
    prompts = as_batch(body.prompt)
    spell_params(request, body.params())
    job = await service.generate(
        request,
        "completions",
        prompts,
        body.given(),
        stream=body.stream,
        choices=body.n,
        score_prompts=body.echo,
    )
    choices = [
        _TextChoice(
            service.tokenizer,
            job.options,
            (prompts[number // body.n], encoded) if body.echo else None,
        )
        for number, encoded in enumerate(job.prompts)
    ]
    envelope = Envelope("cmpl", "text_completion", service.name, body, len(choices))
    if body.stream:
        return EventStream(job, _Chunks(envelope, choices))
    ends = await job.completions()
    fields = (choice.fields(end.tokens) for choice, end in zip(choices, ends, strict=True))
    return await off_loop(job.answer_size, lambda: envelope.whole(fields, ends))


class _Chunks(Events):
    def __init__(self, envelope: Envelope, choices: Sequence["_TextChoice"]) -> None:
        self._envelope = envelope
        self._choices = choices

    def update(self, number: int, news: Token | Completion) -> bytes:
        if isinstance(news, Token):
            return self._envelope.chunk(number, self._choices[number].fields((news,)))
        return self._envelope.last_chunk(number, self._choices[number].fields(()), news)


class _TextChoice:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: GenerateOptions,
        echo: tuple[Prompt, EncodedPrompt] | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._scored = options.logprobs is not None
        self._hidden = tokenizer.special_tokens if options.skip_special_tokens else frozenset()
        self._echo = echo
        self._characters = TextStream()  # without stop strings, which would hold text back
        self._offset = 0

    def fields(self, tokens: Sequence[Token]) -> Fields:
        """For the choice's next tokens. The first call also gives the echo."""
        text, echoed, offsets = self._take_echo() if self._echo else ("", [], [])
        text += "".join([token.text for token in tokens])
        if not self._scored:
            return {"text": text, "logprobs": None}
        for token in tokens:
            offsets.append(self._offset)
            if token.id not in self._hidden:
                self._offset += len(self._characters.push(self._tokenizer.token_bytes(token.id)))
        tokens = [*echoed, *tokens]
        logprobs = {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _take_echo(self) -> tuple[str, list[Token], list[int]]:
        """The prompt's text, its scored tokens, and where in the text each of them starts."""
        assert self._echo
        (prompt, (ids, scores)), self._echo = self._echo, None
        characters = TextStream()
        pieces = [characters.push(self._tokenizer.token_bytes(token)) for token in ids]
        spelt = "".join(pieces) + characters.push(b"", last=True)
        text = prompt if isinstance(prompt, str) else spelt
        added = max(0, spelt.rfind(text))  # by the tokenizer: a first token, or a space
        starts = accumulate(map(len, pieces[:-1]), initial=-added)
        self._offset = len(text)
        offsets = [min(max(0, start), len(text)) for start in starts]
        return text, [Token(ids[0], pieces[0]), *scores], offsets

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        """By distinct names. As at OpenAI, the token itself is always among them."""
        if token.logprob is None:
            return None
        own_name = self._name(token.id)
        named: dict[str, float] = {}
        for other in token.top_logprobs or ():
            name = self._name(other.id)
            if other.id != token.id and (name == own_name or name in named):
                name = f"token_id:{other.id}"
            named[name] = other.logprob
        named[own_name] = token.logprob
        return named

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
