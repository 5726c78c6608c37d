"""The sampling settings that generation_config.json recommends."""

from pathlib import Path

from pydantic import ValidationError

from inkstream.checkpoints.files import Settings, read_settings
from inkstream.errors import CheckpointError
from inkstream.options import GenerateOptions

# These have the same name and meaning in transformers and in `GenerateOptions`.
_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def read_sampling_defaults(path: Path) -> Settings:
    """Only what the file states: transformers' own defaults, such as top-k 50, are not added."""
    settings = read_settings(path, optional=True)
    stated = {name: settings[name] for name in _FIELDS if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        stated["temperature"] = 0.0
    try:
        options = GenerateOptions.model_validate(stated, strict=False)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(
            f"{path} has {problem['loc'][0]} {problem['input']!r} ({problem['msg']}). Correct it"
        ) from None
    return {name: getattr(options, name) for name in stated}
