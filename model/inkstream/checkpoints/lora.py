"""PEFT's LoRA adapters. Each tensor is merged as it is read, so an adapter costs nothing per token.

The result is the model as it was trained. So a head that the base ties to its embedding is untied
if the adapter changes only one of them.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inkstream.checkpoints.families.family import Family, Reader, Stored, positive_number
from inkstream.checkpoints.files import ADAPTER_CONFIG, Settings, reading
from inkstream.checkpoints.repository import Repository
from inkstream.checkpoints.tensors import list_tensors
from inkstream.errors import CheckpointError
from inkstream.reproducible import exact_factor

ROWS_AT_ONCE = 256  # of an update, in float64

# These settings, and any other `use_*` or `*_config`, make an adapter more than W + scale * B @ A.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "target_parameters")
_NOT_VARIANTS = ("use_rslora", "eva_config")
# The other initialisations, such as PiSSA, change the base's weights before training begins.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|token_adapter)(?=\.)")
_PART = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|trainable_tokens_delta)"
)


class Lora:
    """Making one checks the adapter's config, and fetches no weights."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._settings = repository.settings(ADAPTER_CONFIG)
        _refuse_variants(repository.name, self._settings)
        self._file = repository.adapter_file()

    def merged_into(self, base: Stored, family: Family, tied: bool) -> Stored:
        """`tied` is whether the base's config ties its head to its embedding."""
        merged = dict(base)
        ends = (family.embedding, family.head)
        if tied and (shared := base.get(family.embedding) or base.get(family.head)):
            merged = dict.fromkeys(ends, shared) | merged

        def own_name(key: str) -> str | None:
            """An adapter of a multimodal model may have been trained on its text model alone."""
            bare = key.removeprefix(family.optional_prefix)
            return bare if bare in merged else family.own_name(key)

        def change(key: str, how: Callable[[Tensor], Tensor]) -> None:
            if (name := own_name(key)) is None:
                return
            if name not in merged:
                raise self._mismatch(key)
            merged[name] = partial(self._changed, key, merged[name], how)

        whole, parts = self._tensors()
        for key, reader in whole.items():
            if (name := own_name(key)) is None:
                continue
            if name not in merged:
                raise self._mismatch(key)
            merged[name] = reader
        with reading(self._repository.path(self._file)):
            for module, part in parts.items():
                weight = f"{module}.weight"
                if rows := part.pop("trainable_tokens_delta", None):
                    for key in ends if tied and weight.endswith(ends) else [weight]:
                        change(key, partial(_with_rows, self._token_indices(module), rows))
                if not part:
                    continue
                embedding = "lora_embedding_A" in part
                names = "lora_embedding_{}" if embedding else "lora_{}.weight"
                down, up = part[names.format("A")], part[names.format("B")]
                scale = self._scale(module, rank=len(down()))
                transposed = embedding or (family.transposed_blocks and weight != family.head)
                change(weight, partial(_plus_product, up, down, scale, transposed))
                if bias := part.get("lora_B.bias"):
                    change(f"{module}.bias", partial(_plus_bias, bias, scale))
        return merged

    def _tensors(self) -> tuple[Stored, dict[str, dict[str, Reader]]]:
        """Those that replace one of the base's, and by module the parts that change one."""
        whole: dict[str, Reader] = {}
        parts: dict[str, dict[str, Reader]] = {}
        for key, reader in list_tensors([self._repository.path(self._file)]).items():
            key = _WRAPPERS.sub("", key)
            if found := _PART.fullmatch(key):
                parts.setdefault(found[1], {})[found[2]] = reader
            elif ".original_module." not in key and not key.startswith("v_head."):
                whole[key] = reader
        if not whole and not parts:
            raise CheckpointError(
                f"{self._repository.name} has an empty {self._file}. Save it again"
            )
        return whole, parts

    def _scale(self, module: str, rank: int) -> float:
        settings = self._settings
        with reading(self._repository.path(ADAPTER_CONFIG)):
            alphas = settings.get("alpha_pattern") or {}
            pattern = next((p for p in alphas if re.fullmatch(rf"(.*\.)?({p})", module)), None)
            if pattern is None:
                alpha = positive_number(settings, "lora_alpha", 8)
            else:
                alpha = positive_number(alphas, pattern)
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def _token_indices(self, module: str) -> Tensor:
        with reading(self._repository.path(ADAPTER_CONFIG)):
            indices = self._settings["trainable_token_indices"]
            if isinstance(indices, dict):  # by module, where a tied head has its embedding's
                own = [ids for name, ids in indices.items() if module.endswith(name)]
                (indices,) = own or indices.values()
            return torch.tensor(indices, dtype=torch.int64)

    def _changed(self, key: str, read: Reader, how: Callable[[Tensor], Tensor]) -> Tensor:
        # In float32: rounding the sum to bfloat16 would lose much of a small update.
        tensor = read().float()
        try:
            changed = how(tensor)
        except (RuntimeError, IndexError) as error:  # how torch refuses shapes that disagree
            raise self._mismatch(key) from error
        if changed.shape != tensor.shape:
            raise self._mismatch(key)
        return changed

    def _mismatch(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"the adapter {self._repository.name} has a {key} that does not fit its base. "
            f"Check base_model_name_or_path in its {ADAPTER_CONFIG}"
        )


def _plus_product(up: Reader, down: Reader, scale: float, transposed: bool, base: Tensor) -> Tensor:
    left, right = (down().T, up().T) if transposed else (up(), down())
    left, right = (torch.from_numpy(exact_factor(each.float().numpy())) for each in (left, right.T))
    update = torch.cat([(rows @ right.T * scale).float() for rows in left.split(ROWS_AT_ONCE)])
    return update.add_(base)


def _plus_bias(bias: Reader, scale: float, base: Tensor) -> Tensor:
    return base + scale * bias().float()


def _with_rows(indices: Tensor, rows: Reader, base: Tensor) -> Tensor:
    return base.index_copy(0, indices, rows().float())


def _refuse_variants(name: str, settings: Settings) -> None:
    plain = {
        "peft_type": ("LORA",),
        "task_type": ("CAUSAL_LM", None),
        "init_lora_weights": _PLAIN_INITIALISATIONS,
    }
    refused = [
        f"{key} {settings.get(key)!r}" for key in plain if settings.get(key) not in plain[key]
    ]
    for key, value in settings.items():
        variant = key in _VARIANTS or key.startswith("use_") or key.endswith("_config")
        if value and variant and key not in _NOT_VARIANTS:
            refused.append(key)
    if refused:
        raise CheckpointError(
            f"the adapter {name} has {refused[0]}, and only plain LoRA for a causal language model "
            "is supported. Merge it with peft's merge_and_unload, and give the result"
        )
