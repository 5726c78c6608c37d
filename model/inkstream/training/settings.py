"""`TrainingSettings`: everything but the text that decides what a run learns."""

import math
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from inkstream.errors import RequestError
from inkstream.options import GenerateOptions

if TYPE_CHECKING:
    from inkstream.config import GptConfig

Variant = Literal["gpt2", "sinusoidal"]
WARMUP_STEPS = 200


class TrainingSettings(BaseModel):
    """As strict as `GenerateOptions`. A field's docstring is its flag's help."""

    model_config = GenerateOptions.model_config

    variant: Variant = "gpt2"
    """The architecture."""
    layers: int = Field(default=4, ge=1)
    """Transformer blocks."""
    heads: int = Field(default=4, ge=1)
    """Attention heads in each block."""
    dimension: int = Field(default=128, ge=1)
    """The model's width."""
    head_dimension: int | None = Field(default=None, ge=1)
    """The size of a head. By default, dimension / heads."""
    mlp_dimension: int | None = Field(default=None, ge=1)
    """The feed-forward width. By default, 4 x dimension."""
    context: int = Field(default=64, ge=1)
    """How many characters the model sees at once."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of activations that are zeroed in training."""

    steps: int = Field(default=5000, ge=1)
    """Optimiser steps in the whole run."""
    batch_size: int = Field(default=32, ge=1)
    """Windows of text in each step."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The peak, which is reached at the end of the warm-up."""
    warmup_steps: int = Field(default=WARMUP_STEPS, ge=0)
    """Steps over which the learning rate rises. A run too short for the default takes a tenth."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's pull of every parameter towards zero."""
    max_gradient_norm: float = Field(default=1.0, gt=0)
    """Gradients are scaled down to this global norm."""
    evaluate_every: int = Field(default=250, ge=1)
    """Steps between evaluations, each of which also saves the run."""
    evaluation_batches: int = Field(default=20, ge=1)
    """Batches that the validation loss is averaged over."""
    seed: int = Field(default=1337, ge=0, lt=2**64)
    """Fixes the first weights, the batches, the dropout and the sample."""

    @model_validator(mode="before")
    @classmethod
    def _shorten_default_warmup(cls, fields: Any) -> Any:
        steps = fields.get("steps") if isinstance(fields, dict) else None
        if type(steps) is int and 0 < steps <= WARMUP_STEPS:
            return {"warmup_steps": steps // 10} | fields
        return fields

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.steps <= self.warmup_steps:
            raise RequestError(
                f"`steps` {self.steps} must exceed the {self.warmup_steps} warm-up steps. "
                "Raise it, or lower `warmup_steps`",
                "steps",
            )
        try:
            self.gpt_config(vocab_size=1)
        except ValueError as error:
            raise RequestError(str(error), "dimension") from None
        return self

    def gpt_config(self, vocab_size: int) -> "GptConfig":
        from inkstream.config import GptConfig  # brings torch, which listing the fields can skip

        build = GptConfig.sinusoidal if self.variant == "sinusoidal" else GptConfig
        return build(
            vocab_size=vocab_size,
            max_positions=self.context,
            layers=self.layers,
            heads=self.heads,
            dimension=self.dimension,
            head_dimension=self.head_dimension,
            mlp_dimension=self.mlp_dimension,
            dropout=self.dropout,
            tanh_gelu=False,
        )

    def learning_rate_at(self, step: int) -> float:
        """For the step that follows `step` finished ones: a linear rise, then half a cosine."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        decayed = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.learning_rate * (1 + math.cos(math.pi * decayed)) / 2
