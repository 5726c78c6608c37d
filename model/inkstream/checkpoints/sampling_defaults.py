"""The sampling settings that generation_config.json recommends."""

import logging
from pathlib import Path

from pydantic import ValidationError

from inkstream.checkpoints.files import Settings, read_settings
from inkstream.options import GenerateOptions

logger = logging.getLogger(__name__)

# These have the same name and meaning in transformers and in `GenerateOptions`.
_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def read_sampling_defaults(path: Path) -> Settings:
    """Only what the file states: transformers' own defaults, such as top-k 50, are not added."""
    settings = read_settings(path, optional=True)
    stated = {name: settings[name] for name in _FIELDS if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        stated["temperature"] = 0.0
    defaults = {}
    for name, value in stated.items():
        try:
            options = GenerateOptions.model_validate({name: value}, strict=False)
            defaults[name] = getattr(options, name)
        except ValidationError as error:  # a bad recommendation is no reason to refuse the model
            logger.warning("Ignoring %s %r in %s: %s", name, value, path, error.errors()[0]["msg"])
    return defaults
