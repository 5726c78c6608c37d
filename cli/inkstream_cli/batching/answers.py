"""Rows are read as the server reads its requests, and answered many at a time."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any, NamedTuple

from pydantic import ValidationError

from inkstream.chat.replies import Reply
from inkstream.errors import LogitsError, RequestError
from inkstream.language_model import LanguageModel
from inkstream.results import Completion
from inkstream_cli.batching.rows import Row
from inkstream_server.api.generate import GenerateBody
from inkstream_server.api.openai.chat import ChatBody
from inkstream_server.http.errors import first_problem
from inkstream_server.serving.defaults import Defaults
from inkstream_server.settings import MAX_BODY_BYTES

BATCHES_AHEAD = 4
"""How far reading runs ahead of writing. It bounds the memory, and keeps the engine's batch full
while the oldest row, which must be written first, is still being answered."""

Answer = dict[str, Any]


class _Pending(NamedTuple):
    heading: Answer
    future: Future[Completion]
    describe: Callable[[Completion], Answer]


def answer_rows(model: LanguageModel, defaults: Defaults, rows: Iterable[Row]) -> Iterator[Answer]:
    """One answer for each row, in order. A bad row's has `error`, and a failed engine raises."""
    most = BATCHES_AHEAD * model.engine.backend.capacity.max_batch
    pending: deque[_Pending] = deque()
    for row in rows:
        pending.append(_start(model, defaults, row))
        while pending and (len(pending) >= most or pending[0].future.done()):
            yield _finish(pending.popleft())
    yield from map(_finish, pending)


def _start(model: LanguageModel, defaults: Defaults, row: Row) -> _Pending:
    heading: Answer = {"id": None, "line": row.line}
    refused: Future[Completion] = Future()
    try:
        heading["id"], body = _parse(row.text)
        submit = _submit_chat if body.get("messages") is not None else _submit_prompt
        return _Pending(heading, *submit(model, defaults, body))
    except ValidationError as error:
        refused.set_exception(first_problem(error.errors()))
    except RequestError as error:
        refused.set_exception(error)
    return _Pending(heading, refused, _describe_completion)


def _finish(pending: _Pending) -> Answer:
    try:
        return pending.heading | pending.describe(pending.future.result())
    except (RequestError, LogitsError) as error:
        param = error.param if isinstance(error, RequestError) else None
        return pending.heading | {"error": {"message": str(error), "param": param}}


def _parse(text: str) -> tuple[str | int | None, dict[str, Any]]:
    if len(text) > MAX_BODY_BYTES:
        raise RequestError(f"the line is longer than {MAX_BODY_BYTES} characters")
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise RequestError(f"the line is not valid JSON: {reason}") from None
    if not isinstance(body, dict):
        raise RequestError("each line must be one JSON object")
    if not isinstance(identity := body.pop("id", None), str | int | None):
        raise RequestError("id must be text or a whole number", "id")
    return identity, body


_Submitted = tuple[Future[Completion], Callable[[Completion], Answer]]


def _submit_prompt(model: LanguageModel, defaults: Defaults, fields: dict[str, Any]) -> _Submitted:
    body = GenerateBody.model_validate(fields)
    options = defaults.options("generate", body.given())
    future = model.engine.submit(model.encode(body.prompt, options), options, cache_scope="")
    return future, _describe_completion


def _submit_chat(model: LanguageModel, defaults: Defaults, fields: dict[str, Any]) -> _Submitted:
    body = ChatBody.model_validate(fields)
    if body.n > 1:
        raise RequestError("a line has one answer, so n must be 1. Repeat the line instead", "n")
    options = defaults.options("chat", body.given())
    turn = model.chat_format.prepare(body.messages, body.chat_options(), options)
    future = model.engine.submit(turn.prompt, options, constraint=turn.constraint, cache_scope="")
    return future, lambda completion: _describe_reply(turn.reader().finish(completion)[1])


def _describe_completion(completion: Completion) -> Answer:
    return asdict(completion, dict_factory=_without_nulls)


def _describe_reply(reply: Reply) -> Answer:
    calls = [call.model_dump() for call in reply.tool_calls]
    return asdict(reply, dict_factory=_without_nulls) | {"tool_calls": calls}


def _without_nulls(fields: list[tuple[str, Any]]) -> Answer:
    return {name: value for name, value in fields if value is not None}
