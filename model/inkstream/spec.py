"""What the inference pass runs: a description of each layer, with no weights in it.

Layers need not be alike. Back ends read only this, and find the weights under the names of
`GPT.state_dict()`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from inkstream import reproducible
from inkstream.layer_kinds import NormKind, RotaryScaling

if TYPE_CHECKING:
    from inkstream.config import GptConfig

Activation = Literal["gelu", "tanh_gelu", "relu", "silu", "sigmoid"]
PoolingMode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]

STRIP = 32
"""A delta rule's keys and values come in multiples of this size."""
L2_EPSILON = 1e-6
"""A delta rule adds it to the squared length of a query or a key."""


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind
    epsilon: float
    bias: bool


@dataclass(frozen=True)
class RopeSpec:
    """A table of rotary position embeddings. Layers with equal specs share one.

    It has a row for each position. With LongRoPE, only the first `original_context` rows use
    `divisors`. The rows after them start again at position 0 with `long_divisors`, and serve every
    position of a sequence that is longer than that.
    """

    width: int  # of each head's first columns, which turn. Any others stay as they are
    base: float
    scaling: RotaryScaling | None = None
    divisors: tuple[float, ...] | None = None  # of each pair's frequency. Infinity stops a pair
    gain: float = 1.0  # multiplies the cosines and sines
    original_context: int = 0  # the length that the model was first trained for, if that matters
    long_divisors: tuple[float, ...] | None = None
    query_growth: float = 0.0  # queries gain 1 + this x log(1 + position // original_context)


@dataclass(frozen=True)
class AttentionSpec:
    """Attention, in which `heads / key_heads` query heads share each key head."""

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
    value_norm: bool = False  # each value head gets an RMS norm with `qk_norm`'s epsilon, no weight
    kv_layer: int | None = None  # an earlier layer, whose keys and values this one reads as its own
    gated: bool = False  # before the projection, the heads are multiplied by sigmoid(gate(x))
    causal: bool = True  # or else a query sees its whole text, which must then be a single span

    def __post_init__(self) -> None:
        # Kernels index memory by these without checking.
        if self.window is not None and self.window < 1:
            raise ValueError(f"a sliding window must be at least 1, got {self.window}")
        if self.rope and self.rope.width not in range(2, self.head_size + 1, 2):
            raise ValueError(
                f"RoPE width {self.rope.width} must be even and within head size {self.head_size}"
            )
        if not self.causal and (self.window or self.kv_layer is not None):
            raise ValueError("attention that is not causal has its own keys, and no window")
        if self.key_heads < 1 or self.heads % self.key_heads:
            raise ValueError(f"heads {self.heads} must divide by key heads {self.key_heads}")

    @property
    def stored_heads(self) -> int:
        """The key heads that this layer computes and keeps in the KV cache."""
        return self.key_heads if self.kv_layer is None else 0


@dataclass(frozen=True)
class ConvolutionSpec:
    """A short causal convolution of each channel: a product [b | c | x] becomes c * conv(b * x)."""

    width: int
    taps: int
    bias: bool

    def __post_init__(self) -> None:
        _require_counts(taps=self.taps)

    @property
    def channels(self) -> int:
        return self.width

    @property
    def input_width(self) -> int:
        return 3 * self.width


@dataclass(frozen=True)
class DeltaRuleSpec:
    """The gated delta rule, in which each head keeps a matrix M from keys to values.

    From a product [q | k | v | z | b | a], the first three pass a short causal convolution and a
    SiLU, and q and k get unit length. Then at each position:

        M *= exp(-rate * softplus(a + bias))
        M += outer(k, sigmoid(b) * (v - k M))
        output = rms_norm(q M / sqrt(key_size)) * silu(z)
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float
    bias: ClassVar[bool] = False

    def __post_init__(self) -> None:
        sizes = {"key_size": self.key_size, "value_size": self.value_size}
        _require_counts(heads=self.heads, key_heads=self.key_heads, taps=self.taps, **sizes)
        if self.heads % self.key_heads:
            raise ValueError(f"heads {self.heads} must divide by key heads {self.key_heads}")
        if self.key_size % STRIP or self.value_size % STRIP:
            raise ValueError(f"a delta rule's head sizes must divide by {STRIP}, got {sizes}")

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.width

    @property
    def input_width(self) -> int:
        return self.channels + self.width + 2 * self.heads


RecurrentSpec = ConvolutionSpec | DeltaRuleSpec
"""A mixer that carries a state of fixed size, where attention keeps every position."""


def _require_counts(**counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}")


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool  # the first product is [2 x width]: its activated first half gates the second
    bias: bool
    large_activations: bool = False  # they may pass float16's range


@dataclass(frozen=True)
class LayerSpec:
    """x += post_norm(mixer(mixer_norm(x))), and then x += post_norm(mlp(mlp_norm(x)))."""

    mixer_norm: NormSpec
    mixer: AttentionSpec | RecurrentSpec
    mlp_norm: NormSpec
    mlp: MlpSpec
    post_norm: NormSpec | None = None
    scaled: bool = False  # at the end, x is multiplied by a stored number
    normed_stream: bool = False  # as in BERT, `mixer_norm` and `mlp_norm` replace x itself

    def __post_init__(self) -> None:
        if self.scaled and not self.post_norm:
            raise ValueError("a scaled layer needs a post_norm")

    @property
    def attention(self) -> AttentionSpec:
        """The mixer of a layer that is known to attend."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer


@dataclass(frozen=True)
class LayerInputSpec:
    """Per-layer embeddings, which add a third branch to each layer.

    A layer's input mixes a vector of its own for the token with a normed projection of the token's
    first vector. The branch is x += norm(proj(activation(gate(x)) * input)).
    """

    width: int
    activation: Activation
    norm: NormSpec


@dataclass(frozen=True)
class PoolingSpec:
    """How an embedding model makes one vector of a text's rows, after the final norm."""

    modes: tuple[PoolingMode, ...]  # their vectors are joined
    normalized: bool  # to unit length
    dimensions: int  # the vector is cut to this many first
    prompts: tuple[tuple[str, str], ...] = ()  # by name: what a caller may put before each text
    default_prompt: str = ""

    @property
    def last_only(self) -> bool:
        """Whether it reads no row but a text's last, which is the drawn one."""
        return self.modes == ("lasttoken",)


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
    embedding_scale: float = 1.0  # multiplies the token vectors, but not a tied head
    logit_cap: float | None = None  # a soft cap: logits become cap * tanh(logits / cap)
    layer_inputs: LayerInputSpec | None = None
    pooling: PoolingSpec | None = None  # with one, the model embeds texts and has no head

    def __post_init__(self) -> None:
        if not self.causal and len({layer.mixer for layer in self.layers}) > 1:
            raise ValueError("an encoder's layers must all attend alike")
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer
            if isinstance(mixer, AttentionSpec) and mixer.kv_layer is not None:
                stored = self.kv_shapes[:index][mixer.kv_layer]
                if stored != (mixer.key_heads, mixer.head_size):
                    raise ValueError(f"layer {index} cannot read layer {mixer.kv_layer}'s keys")

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [each.mixer for each in self.layers if isinstance(each.mixer, AttentionSpec)]

    @property
    def causal(self) -> bool:
        """False for an encoder."""
        return all(each.causal for each in self.attentions)

    @property
    def rope_switch(self) -> int:
        """The length past which a sequence turns by LongRoPE's long frequencies. 0 is never."""
        ropes = (each.rope for each in self.attentions if each.rope)
        return next((rope.original_context for rope in ropes if rope.long_divisors), 0)

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        """For each layer, the key heads that it keeps in the KV cache, and their size.

        An encoder needs a layer's keys only within that layer, so all use the first one's room.
        """
        shapes = [
            (mixer.stored_heads, mixer.head_size) if isinstance(mixer, AttentionSpec) else (0, 0)
            for mixer in (layer.mixer for layer in self.layers)
        ]
        return shapes if self.causal else shapes[:1]


def spec_of(config: "GptConfig") -> ModelSpec:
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


def layer_spec_of(config: "GptConfig", layer: int = 0) -> LayerSpec:
    norm = NormSpec(config.norm, config.norm_epsilon, bias=config.norm == "layer")
    scale = reproducible.power(config.head_size, -0.5) if config.scale_by_head_size else 1.0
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
