"""The files in which sentence-transformers says how a model embeds a text.

modules.json lists the steps. Those that run here are the model itself, pooling, and an optional
normalisation, in that order. Anything else that would change a vector is refused by name.
"""

import json
from dataclasses import replace
from typing import Any, get_args

from inkstream.checkpoints.families.family import Family, Stored, refuse_settings
from inkstream.checkpoints.files import (
    MODULES,
    PROMPTS_CONFIG,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
    Settings,
    read_text,
    reading,
)
from inkstream.checkpoints.repository import Repository
from inkstream.checkpoints.source import Source
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec, PoolingMode, PoolingSpec

_STEPS = ["Transformer", "Pooling", "Normalize"]
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older files have a flag for each mode. This is the order in which their vectors are joined."""


def with_pooling(spec: ModelSpec, source: Source) -> ModelSpec:
    """`spec`, as an embedding model's if the files describe one."""
    repository = source.having(MODULES)
    described = repository.settings(PROMPTS_CONFIG)
    kind = described.get("model_type", "SentenceTransformer")
    if kind != "SentenceTransformer" or not repository.has(MODULES):
        if spec.causal:
            return spec
        problem = f"is a {kind}" if repository.has(MODULES) else f"has no {MODULES}"
        raise CheckpointError(
            f"{repository.name} is an encoder, which can only embed texts, but it {problem}. "
            "Use an embedding model that sentence-transformers has saved"
        )
    folders = _step_folders(repository)
    with reading(repository.path(file := f"{folders[1]}/config.json")):
        pooled = repository.settings(file)
        modes = _modes(pooled, spec)
    pooling = PoolingSpec(modes, len(folders) == len(_STEPS), len(modes) * spec.dimension)
    if described:
        with reading(repository.path(PROMPTS_CONFIG)):
            pooling = _with_prompts(pooling, described, pooled)
    return replace(spec, context=_length_limit(source, spec), pooling=pooling, tied_head=True)


def without_spare_weights(stored: Stored, family: Family, spec: ModelSpec) -> Stored:
    """An embedding model needs no head, nor the positions past its length limit."""
    kept = {name: reader for name, reader in stored.items() if name != family.head}
    (positions,) = family.sources("position_embedding.weight")
    if positions in kept:
        kept[positions] = lambda: stored[positions]()[: spec.context]
    return kept


def _step_folders(repository: Repository) -> list[str]:
    with reading(repository.path(MODULES)):
        modules = json.loads(read_text(repository.path(MODULES)))
        for index, module in enumerate(modules):
            package, *_, name = module["type"].split(".")
            if package != "sentence_transformers" or [name] != _STEPS[index : index + 1]:
                raise CheckpointError(
                    f"the module {module['type']!r} in {MODULES} is not supported. "
                    "Use a model with Transformer, Pooling and an optional Normalize, in that order"
                )
        if len(modules) < 2:
            raise CheckpointError(f"{MODULES} has no Pooling. Use a model that gives one vector")
        return [str(module["path"]) for module in modules]


def _modes(settings: Settings, spec: ModelSpec) -> tuple[PoolingMode, ...]:
    flagged = [mode for flag, mode in _OLD_MODES.items() if settings.get(flag)]
    stated: Any = settings.get("pooling_mode") or flagged or "mean"
    modes = tuple(stated if isinstance(stated, list) else [stated])
    # A decoder reads a long text in chunks, and only the last chunk's rows are at hand.
    offered = ("lasttoken",) if spec.causal else get_args(PoolingMode)
    for mode in modes:
        if mode not in offered:
            raise CheckpointError(
                f"the pooling mode {mode!r} is not supported for this architecture. "
                f"Use a model with one of: {', '.join(offered)}"
            )
    return modes


def _with_prompts(pooling: PoolingSpec, settings: Settings, pooled: Settings) -> PoolingSpec:
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise TypeError("prompts must be texts")
    if any(prompts.values()) and not pooled.get("include_prompt", True):
        raise CheckpointError("include_prompt false is not supported. Use a model without it")
    default = settings.get("default_prompt_name")
    return replace(
        pooling,
        dimensions=min(pooling.dimensions, _count(settings, "truncate_dim", pooling.dimensions)),
        prompts=tuple(prompts.items()),
        default_prompt=prompts[default] if default else "",
    )


def _length_limit(source: Source, spec: ModelSpec) -> int:
    """The model's own `max_seq_length`, or else its tokenizer's, within its positions."""
    own, repository = source.having(SENTENCE_CONFIG), source.having(TOKENIZER_CONFIG)
    limit = spec.context
    if settings := repository.settings(TOKENIZER_CONFIG):
        if settings.get("truncation_side") == "left":
            raise CheckpointError("truncation_side left is not supported. Use a model without it")
        with reading(repository.path(TOKENIZER_CONFIG)):
            limit = _count(settings, "model_max_length", limit)
    if settings := own.settings(SENTENCE_CONFIG):
        with reading(own.path(SENTENCE_CONFIG)):
            _require_plain_text(settings)
            limit = _count(settings, "max_seq_length", limit)
    return min(limit, spec.context)


def _require_plain_text(settings: Settings) -> None:
    refuse_settings(settings, "processing_kwargs", "query_expansion")
    refuse_settings(settings, "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
    if (task := settings.get("transformer_task")) not in (None, "feature-extraction"):
        raise CheckpointError(f"transformer_task {task!r} is not supported. Use feature-extraction")
    if "message" in settings.get("modality_config", ()):
        raise CheckpointError(
            "the modality 'message', which puts each text through a chat template, is not "
            f"supported. Use a model whose {SENTENCE_CONFIG} has only 'text'"
        )


def _count(settings: Settings, name: str, default: int) -> int:
    """transformers writes a length with no limit as a huge number, sometimes a float."""
    value = settings.get(name)
    if value is not None and (type(value) not in (int, float) or value < 1):
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return default if value is None else int(value)
