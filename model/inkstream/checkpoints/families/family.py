"""What it takes to support a model family: a reader for its config, and a map of names."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Self

from torch import Tensor

from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec

Reader = Callable[[], Tensor]
Stored = Mapping[str, Reader]
"""By the names that the checkpoint gives them."""

_SPARE_HEADS = ("v_head.*",)  # TRL's value head, which a model of any family can have
_TEXT_MODEL = re.compile(r"(?:model\.)?language_model\.(.+)|(lm_head\..+)")
_LAYER = re.compile(r"(?<=^blocks\.)\d+")
_NORM_WEIGHT = re.compile(r"(\bln_final|ln[12]|\.[qk]_norm)\.weight$")
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "gelu": {"activation": "gelu", "tanh_gelu": False},
    "gelu_new": {"activation": "gelu", "tanh_gelu": True},
    "gelu_fast": {"activation": "gelu", "tanh_gelu": True},
    "gelu_pytorch_tanh": {"activation": "gelu", "tanh_gelu": True},
    "relu": {"activation": "relu"},
    "silu": {"activation": "silu"},
    "swish": {"activation": "silu"},
}


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Settings], GptConfig | ModelSpec]
    """A `GptConfig` if one can express the model, which `GPT` can then train. Or else its spec."""
    modules: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """`GPT`'s module names to the checkpoint's, with {} for the layer. Several are stacked."""
    optional_prefix: str = ""
    """What a checkpoint may have before those names."""
    transposed_blocks: bool = False
    """Whether the blocks' matrices are stored as [inputs, outputs]."""
    unused: tuple[str, ...] = ()
    """Shell patterns for the stored tensors that are never read, such as buffers."""
    transform: Callable[[str, Tensor, ModelSpec], Tensor] = lambda name, tensor, spec: tensor
    """Changes a parameter as it loads, once it has `GPT`'s name and layout."""
    rearrange: Callable[[Stored, Settings], Stored] = lambda stored, settings: stored
    """Drops or repeats stored tensors, where that depends on the text model's config."""
    multimodal: bool = False
    """Whether the text model is one part of the checkpoint. Its other parts are never read."""

    def as_multimodal(self) -> Self:
        return replace(self, multimodal=True)

    def text_settings(self, settings: Settings) -> Settings:
        """The part of config.json that `read_config` and `rearrange` are given."""
        if not self.multimodal:
            return settings
        outer = {key: settings[key] for key in settings.keys() & {"tie_word_embeddings"}}
        text: Settings = settings["text_config"]
        return text | outer

    def own_name(self, key: str) -> str | None:
        """A stored tensor's name as `modules` has it, or None if generating text needs none."""
        if self.multimodal:
            if not (found := _TEXT_MODEL.fullmatch(key)):
                return None
            key = found[1] or found[2]
        if any(fnmatchcase(key, pattern) for pattern in (*self.unused, *_SPARE_HEADS)):
            return None
        return key.removeprefix(self.optional_prefix)

    def sources(self, name: str) -> list[str]:
        """The stored tensors that are stacked to make the parameter `name`."""
        module, _, parameter = name.rpartition(".")
        layers = _LAYER.findall(module)
        pattern = _LAYER.sub("{}", module)
        sources = self.modules.get(pattern, (pattern,))
        return [f"{source.format(*layers)}.{parameter}" for source in sources]

    @property
    def embedding(self) -> str:
        return self.sources("token_embedding.weight")[0]

    @property
    def head(self) -> str:
        return self.sources("head.weight")[0]


def norms_plus_one(name: str, tensor: Tensor, spec: ModelSpec) -> Tensor:
    """A `transform` for norms that multiply by (1 + weight). The sum needs float32."""
    return tensor.float() + 1 if _NORM_WEIGHT.search(name) else tensor


def activation_fields(name: str) -> dict[str, Any]:
    """The `GptConfig` fields for an activation as transformers names it."""
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"the activation {name!r} is not supported. Use one of: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def positive_number(settings: Settings, name: str, default: float | None = None) -> float:
    """A setting that would otherwise fail, or give NaN, only once the model runs."""
    value: float = settings[name] if default is None else settings.get(name, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return value


def require_causal(settings: Settings) -> None:
    """With `is_causal` off, transformers lets every position see the later ones too."""
    if settings.get("is_causal") is False:
        raise CheckpointError("is_causal false is not supported. Use a causal language model")


def refuse_settings(settings: Settings, *names: str) -> None:
    """Refuse a model that turns on something which changes the maths and is not built."""
    for name in names:
        if settings.get(name):
            raise CheckpointError(f"{name} is not supported. Use a model without it")
