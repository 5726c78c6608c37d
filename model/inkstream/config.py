"""The shape of the trainable decoder, whose layers are all alike."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import torch

from inkstream.layer_kinds import NormKind, RotaryScaling

Positions = Literal["learned", "sinusoidal", "rotary"]
Activation = Literal["gelu", "relu", "silu"]
Initialization = Literal["gpt2", "torch"]


@dataclass(frozen=True)
class GptConfig:
    """The defaults are GPT-2 small."""

    vocab_size: int = 50257
    max_positions: int = 1024
    layers: int = 12
    heads: int = 12
    dimension: int = 768
    dropout: float = 0.0
    tanh_gelu: bool = True
    dtype: torch.dtype = torch.float32
    initialization: Initialization = "gpt2"

    positions: Positions = "learned"
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None

    norm: NormKind = "layer"
    norm_epsilon: float = 1e-5

    head_dimension: int | None = None  # None: dimension / heads
    kv_heads: int | None = None  # None: one for each query head
    qkv_bias: bool = True
    qk_norm: bool = False
    scale_by_head_size: bool = True
    scale_by_layer: bool = False
    attention_projection: bool = True
    projection_bias: bool = True

    mlp_dimension: int | None = None  # None: 4 x dimension
    activation: Activation = "gelu"
    gated_mlp: bool = False
    mlp_bias: bool = True

    tied_head: bool = True
    head_bias: bool = False

    @classmethod
    def sinusoidal(cls, **fields: Any) -> Self:
        """Fixed positions, ReLU, no attention projection and an untied head, at any size."""
        variant: dict[str, Any] = {
            "positions": "sinusoidal",
            "activation": "relu",
            "attention_projection": False,
            "tied_head": False,
            "head_bias": True,
            "initialization": "torch",
        }
        return cls(**variant | fields)

    def __post_init__(self) -> None:
        self._check_fields()
        if self.head_dimension is None and self.dimension % self.heads:
            raise ValueError(f"dimension {self.dimension} must divide by heads {self.heads}")
        if self.heads % self.key_heads:
            raise ValueError(f"heads {self.heads} must divide by kv_heads {self.kv_heads}")
        if not self.attention_projection and self.query_width != self.dimension:
            raise ValueError(
                f"without an attention projection, heads x head size ({self.heads} x "
                f"{self.head_size}) must equal dimension {self.dimension}"
            )
        if self.tied_head and self.head_bias:
            raise ValueError("head_bias needs tied_head=False: a tied head has no parameters")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, got {self.head_size}")

    def _check_fields(self) -> None:
        sizes = ("vocab_size", "max_positions", "layers", "heads", "dimension")
        optional_sizes = ("head_dimension", "kv_heads", "mlp_dimension")
        for name in sizes + optional_sizes:
            size = getattr(self, name)
            if not (type(size) is int and size > 0) and (name in sizes or size is not None):
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        choices = {
            "positions": Positions,
            "norm": NormKind,
            "activation": Activation,
            "initialization": Initialization,
        }
        for name, kind in choices.items():
            if (value := getattr(self, name)) not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, got {value!r}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {self.dropout}")

    @property
    def head_size(self) -> int:
        return self.head_dimension or self.dimension // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def mlp_width(self) -> int:
        return self.mlp_dimension or 4 * self.dimension
