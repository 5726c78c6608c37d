"""What the streams of all chat dialects share."""

from abc import abstractmethod

from inkstream.chat.replies import Delta, Reply
from inkstream.results import Completion, Token
from inkstream_server.api.streaming import Events, EventStream
from inkstream_server.serving.chat_job import ChatJob


class ChatEvents(Events):
    """A dialect words the `opening`, each `delta`, each choice's `ending`, and an `error`."""

    def __init__(self, chat: ChatJob) -> None:
        self.chat = chat

    @abstractmethod
    def delta(self, choice: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def ending(self, choice: int, reply: Reply) -> bytes: ...

    def update(self, number: int, news: Token | Completion) -> bytes:
        deltas, reply = self.chat.read(number, news)
        events = b"".join([self.delta(number, delta) for delta in deltas])
        return events + self.ending(number, reply) if reply else events

    def response(self) -> EventStream:
        return EventStream(self.chat.job, self)
