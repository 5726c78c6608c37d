"""What the inference pass runs: a description of each layer, with no weights in it.

Layers need not be alike. Back ends read only this, and find the weights under the names of
`GPT.state_dict()`.
"""

from dataclasses import dataclass
from typing import Literal

from inkstream.config import GptConfig, NormKind, RotaryScaling

Activation = Literal["gelu", "tanh_gelu", "relu", "silu"]


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind
    epsilon: float
    bias: bool


@dataclass(frozen=True)
class RopeSpec:
    """A table of rotary position embeddings. Layers with equal specs share one."""

    width: int  # the head size
    base: float
    scaling: RotaryScaling | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention, in which `heads / key_heads` query heads share each key head."""

    heads: int
    key_heads: int
    head_size: int
    scale: float  # multiplies the query-key products
    rope: RopeSpec | None
    qk_norm: NormSpec | None  # of each query and key head, before RoPE
    qkv_bias: bool
    projection: bool  # without one, the heads are added straight to the residual stream
    projection_bias: bool
    window: int | None = None  # a query sees only this many positions, its own included

    def __post_init__(self) -> None:
        # Kernels index memory by these without checking.
        if self.window is not None and self.window < 1:
            raise ValueError(f"a sliding window must be at least 1, got {self.window}")
        if self.rope and self.rope.width != self.head_size:
            raise ValueError(f"RoPE width {self.rope.width} is not head size {self.head_size}")


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool  # the first product is [2 x width]: its activated first half gates the second
    bias: bool


@dataclass(frozen=True)
class LayerSpec:
    """x += mixer(mixer_norm(x)), and then x += mlp(mlp_norm(x))."""

    mixer_norm: NormSpec
    mixer: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    context: int
    dimension: int
    positions: Literal["learned", "sinusoidal"] | None  # what is added to the token vectors
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_head: bool
    head_bias: bool


def spec_of(config: GptConfig) -> ModelSpec:
    layers = tuple(layer_spec_of(config, layer) for layer in range(config.layers))
    return ModelSpec(
        config.vocab_size,
        config.max_positions,
        config.dimension,
        None if config.positions == "rotary" else config.positions,
        layers,
        layers[-1].mlp_norm,
        config.tied_head,
        config.head_bias,
    )


def layer_spec_of(config: GptConfig, layer: int = 0) -> LayerSpec:
    norm = NormSpec(config.norm, config.norm_epsilon, bias=config.norm == "layer")
    scale = config.head_size**-0.5 if config.scale_by_head_size else 1.0
    rope = RopeSpec(config.head_size, config.rotary_base, config.rotary_scaling)
    attention = AttentionSpec(
        config.heads,
        config.key_heads,
        config.head_size,
        scale / (layer + 1) if config.scale_by_layer else scale,
        rope if config.positions == "rotary" else None,
        norm if config.qk_norm else None,
        config.qkv_bias,
        config.attention_projection,
        config.projection_bias,
    )
    tanh = config.activation == "gelu" and config.tanh_gelu
    activation: Activation = "tanh_gelu" if tanh else config.activation
    mlp = MlpSpec(config.mlp_width, activation, config.gated_mlp, config.mlp_bias)
    return LayerSpec(norm, attention, norm, mlp)
