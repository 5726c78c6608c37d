"""Every rule on how long a prompt and its answer may be."""

from dataclasses import dataclass

from inkstream.errors import ContextLengthError, RequestError
from inkstream.options import GenerateOptions
from inkstream.text.tokenizer import Tokenizer

MAX_RECOMPUTED_TOKENS = 524_288
"""For a server's request that slides its window or turns the cache off."""
MAX_SLIDING_PROMPT_TOKENS = 65_536
"""Of a prompt that is longer than the context. Penalties and bans read all of it."""

_SLIDE = 'or set overflow to "slide" to keep the newest tokens'


@dataclass(frozen=True)
class Lengths:
    context: int
    kv_tokens: int
    """What the KV cache holds. A sequence's last token is drawn but never computed."""

    def new_tokens(self, prompt: int, options: GenerateOptions, scored: bool = False) -> int:
        """The most tokens that may follow a prompt of this length. What cannot fit is refused."""
        wanted = options.max_new_tokens
        if scored and prompt > self.context:
            raise self._too_long(f"{prompt} tokens", "or do not score it")
        if options.overflow != "slide" and prompt + min(1, wanted) > self.context:
            raise self._too_long(f"{prompt} tokens", _SLIDE)
        if options.overflow == "stop":
            wanted = min(wanted, self.context - prompt, max(1, self.kv_tokens + 1 - prompt))
        if options.overflow == "error" and prompt + wanted > self.context:
            raise ContextLengthError(
                f"the prompt's {prompt} tokens and {wanted} new ones exceed the context of "
                f"{self.context}. Ask for fewer, {_SLIDE}",
                "max_new_tokens",
            )
        if (needed := min(self.context, prompt + max(1, wanted) - 1)) > self.kv_tokens:
            raise ContextLengthError(
                f"the prompt and its answer need {needed} tokens of KV cache, which holds "
                f"{self.kv_tokens}. Ask for less, or load the model with a larger kv_cache_mb",
                "prompt" if prompt > self.kv_tokens else "max_new_tokens",
            )
        return wanted

    def check_text(self, characters: int, tokenizer: Tokenizer, options: GenerateOptions) -> None:
        """Refuse a text that could never fit the context, without the work of encoding it."""
        bounded = options.overflow != "slide" and characters > self.context
        if bounded and characters > self.context * tokenizer.longest_token:
            raise self._too_long(f"{characters} characters", _SLIDE)

    def check_work(self, prompts: list[int], options: GenerateOptions) -> None:
        """A shared server's bounds on the work of one request, given its prompts' lengths."""
        recomputed = 0
        for prompt in prompts:
            wanted = self.new_tokens(prompt, options)
            if prompt > (limit := max(self.context, MAX_SLIDING_PROMPT_TOKENS)):
                raise ContextLengthError(
                    f"prompt is too long: {prompt} tokens, and the limit with a sliding window is "
                    f"{limit}. Send only its end",
                    "prompt",
                )
            growing = range(prompt, min(self.context + 1, prompt + wanted))
            recomputed += (wanted - len(growing)) * self.context
            if not options.use_cache:
                recomputed += len(growing) * (growing.start + growing.stop - 1) // 2
        if recomputed > MAX_RECOMPUTED_TOKENS:
            cause = "sliding the window" if options.use_cache else "use_cache=false"
            raise RequestError(
                f"{cause} would recompute {recomputed} tokens, and the limit is "
                f"{MAX_RECOMPUTED_TOKENS}. Ask for fewer new tokens",
                "max_new_tokens",
            )

    def _too_long(self, size: str, remedy: str) -> ContextLengthError:
        return ContextLengthError(
            f"prompt is too long: {size}, and the context holds {self.context} tokens. "
            f"Shorten it, {remedy}",
            "prompt",
        )
