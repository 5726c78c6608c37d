"""`LoadSettings`: the one definition of how a model may be loaded."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inkstream.errors import DeviceError

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal[16, 8, 4, 32]

MAX_BATCH = {"cpu": 64, "cuda": 256}


class LoadSettings(BaseModel):
    """Settings left at None are chosen for the device."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    device: Device = "auto"
    """Where the model runs."""
    cpu_fallback: Literal["on", "off"] = "on"
    """Whether device auto takes the CPU when there is a GPU that it cannot use."""
    dependent_launch: Literal["auto", "off"] = "auto"
    """Whether a CUDA kernel may start while the one before it ends, from Hopper on."""
    precision: Precision = 16
    """Bits per weight. 32 is the slow torch reference."""
    speculation: Literal["auto", "off"] = "auto"
    """Whether to guess tokens ahead where that is faster. It never changes an answer."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads. By default, one for each usable core."""
    max_batch: int | None = Field(default=None, ge=1)
    """Sequences in one step."""
    max_queue: int | None = Field(default=None, ge=0)
    """Sequences that may wait beyond those."""
    kv_cache_mb: int | None = Field(default=None, ge=1)
    """The most memory for keys and values."""
    chat_template: Path | None = None
    """A file with a Jinja chat template, to use in place of the model's own."""
    weight_cache_mb: int = Field(default=20_000, ge=0)
    """The most disk space for packed weights, which make later starts quick. 0 keeps none."""
    weight_cache_dir: Path | None = None
    """Where they are kept. By default, in inkstream/weights under the user's cache folder."""

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """For the library, in which a bad setting is an `InkstreamError`."""
        try:
            return cls(**settings)
        except ValidationError as error:
            problem = error.errors()[0]
            raise DeviceError(f"{problem['loc'][0]}: {problem['msg']}") from None
