"""A job whose one result is a vector for each of its texts."""

from contextlib import closing

from inkstream.engine.embedding import Embeddings
from inkstream_server.serving.job import Job


class EmbeddingJob(Job[Embeddings]):
    _texts = _prompt_tokens = 0

    async def embeddings(self) -> Embeddings:
        with closing(self):
            await self._ready.wait()
            (future,) = self._futures
            if future.cancelled():
                self.raise_if_cancelled()
            result = future.result()
            self._texts, self._prompt_tokens = len(result.vectors), result.prompt_tokens
            return result

    def summary(self) -> dict[str, object]:
        """For the log. Only a job that has finished reports any."""
        return {"prompt_tokens": self._prompt_tokens, "texts": self._texts}
