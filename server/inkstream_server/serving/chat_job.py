"""A job whose tokens are read as chat: deltas while it runs, and a `Reply` for each choice."""

from collections.abc import Sequence

from inkstream.chat.replies import Delta, Reply
from inkstream.chat.turn import Turn
from inkstream.results import Completion, Token
from inkstream_server.serving.generation_job import GenerationJob
from inkstream_server.serving.workers import off_loop


class ChatJob:
    def __init__(self, job: GenerationJob, turn: Turn) -> None:
        self.job = job
        self.prompt_tokens = len(turn.prompt)
        # Without a seed each choice draws its own, which then replays it alone.
        self._readers = [turn.reader(job.choice(number)) for number in range(len(job.prompts))]

    def read(self, choice: int, news: Token | Completion) -> tuple[Sequence[Delta], Reply | None]:
        """What one update of a streamed job adds. The reply comes with its choice's last deltas."""
        reader = self._readers[choice]
        return (reader.feed(news), None) if isinstance(news, Token) else reader.finish(news)

    async def replies(self) -> list[Reply]:
        """Wait for the end of every choice."""
        ends = list(zip(self._readers, await self.job.completions(), strict=True))
        return await off_loop(
            self.job.answer_size, lambda: [reader.finish(end)[1] for reader, end in ends]
        )
