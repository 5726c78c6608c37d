"""The name and shape of each weight that a `ModelSpec` needs, as in `GPT.state_dict()`."""

import torch

from inkstream.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    LayerInputSpec,
    LayerSpec,
    ModelSpec,
    NormSpec,
    RecurrentSpec,
)

Shapes = dict[str, torch.Size]


def parameter_shapes(spec: ModelSpec) -> Shapes:
    width = spec.dimension
    shapes = _linear("token_embedding", spec.vocab_size, width, bias=False)
    if spec.positions == "learned":
        shapes |= _linear("position_embedding", spec.context, width, bias=False)
    for number, layer in enumerate(spec.layers):
        shapes |= _layer(f"blocks.{number}", layer, width)
    if spec.layer_inputs:
        shapes |= _layer_inputs(spec.layer_inputs, spec)
    shapes |= _norm("ln_final", spec.final_norm, width)
    if not spec.tied_head:
        shapes |= _linear("head", spec.vocab_size, width, spec.head_bias)
    return shapes


def _layer(name: str, layer: LayerSpec, width: int) -> Shapes:
    mixer, mlp = layer.mixer, layer.mlp
    shapes = (
        _norm(f"{name}.ln1", layer.mixer_norm, width)
        | (
            _attention(f"{name}.attn", mixer, width)
            if isinstance(mixer, AttentionSpec)
            else _recurrent(f"{name}.recurrent", mixer, width)
        )
        | _norm(f"{name}.ln2", layer.mlp_norm, width)
        | _linear(f"{name}.mlp.fc1", mlp.width * (2 if mlp.gated else 1), width, mlp.bias)
        | _linear(f"{name}.mlp.fc2", width, mlp.width, mlp.bias)
    )
    if norm := layer.post_norm:
        shapes |= _norm(f"{name}.post_ln1", norm, width) | _norm(f"{name}.post_ln2", norm, width)
    return shapes | {f"{name}.layer_scalar": torch.Size([1])} if layer.scaled else shapes


def _layer_inputs(inputs: LayerInputSpec, spec: ModelSpec) -> Shapes:
    width, total = spec.dimension, len(spec.layers) * inputs.width
    shapes = (
        _linear("layer_inputs.embedding", spec.vocab_size, total, bias=False)
        | _linear("layer_inputs.proj", total, width, bias=False)
        | _norm("layer_inputs.ln", inputs.norm, inputs.width)
    )
    for number in range(len(spec.layers)):
        shapes |= _linear(f"blocks.{number}.input.gate", inputs.width, width, bias=False)
        shapes |= _linear(f"blocks.{number}.input.proj", width, inputs.width, bias=False)
        shapes |= _norm(f"blocks.{number}.input.post_ln", inputs.norm, width)
    return shapes


def _attention(name: str, attention: AttentionSpec, width: int) -> Shapes:
    size = attention.head_size
    queries, keys = attention.heads * size, attention.stored_heads * size
    parts = "qkv" if keys else "q"
    shapes = _linear(f"{name}.{parts}", queries + 2 * keys, width, attention.qkv_bias)
    if norm := attention.qk_norm:
        for part in parts[:2]:
            shapes |= _norm(f"{name}.{part}_norm", norm, size)
    if attention.gated:
        shapes |= _linear(f"{name}.gate", queries, width, attention.qkv_bias)
    if attention.projection:
        shapes |= _linear(f"{name}.proj", width, queries, attention.projection_bias)
    return shapes


def _recurrent(name: str, mixer: RecurrentSpec, width: int) -> Shapes:
    shapes = (
        _linear(f"{name}.input", mixer.input_width, width, mixer.bias)
        | _linear(f"{name}.conv", mixer.channels, mixer.taps, mixer.bias)
        | _linear(f"{name}.proj", width, mixer.width, mixer.bias)
    )
    shapes[f"{name}.conv.weight"] = torch.Size([mixer.channels, 1, mixer.taps])
    if isinstance(mixer, DeltaRuleSpec):
        sizes = {"A_log": mixer.heads, "dt_bias": mixer.heads, "norm.weight": mixer.value_size}
        shapes |= {f"{name}.{part}": torch.Size([size]) for part, size in sizes.items()}
    return shapes


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes = {f"{name}.weight": torch.Size([outputs, inputs])}
    return shapes | {f"{name}.bias": torch.Size([outputs])} if bias else shapes


def _norm(name: str, norm: NormSpec, width: int) -> Shapes:
    parameters = ("weight", "bias") if norm.bias else ("weight",)
    return {f"{name}.{parameter}": torch.Size([width]) for parameter in parameters}
