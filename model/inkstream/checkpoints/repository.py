"""The files of one model, and what to say when they are not those of a model that can be read."""

import re
from pathlib import Path

from inkstream.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    SHARD_INDEX,
    WEIGHTS,
    Settings,
    read_settings,
    reading,
)
from inkstream.errors import CheckpointError

GGUF_ADVICE = "GGUF is not read. Give the safetensors model that it was made from"
_PICKLE = re.compile(r"(pytorch|adapter)_model.*\.bin|.*\.(pt|pth|ckpt)")


class Repository:
    """A folder on this machine. `name` is what messages call it."""

    revision: str | None = None

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def path(self, file: str) -> Path:
        """Where `file` is, if the repository has it."""
        return self.folder / file

    def files(self) -> list[str]:
        """Every file, down to those in the subfolders."""
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return [str(path.relative_to(self.folder)) for path in paths]

    def settings(self, file: str) -> Settings:
        """The contents of a JSON file, or none if there is no such file."""
        return read_settings(self.path(file), optional=True)

    def config(self) -> Settings:
        if not self.has(CONFIG):
            raise self._lacks(CONFIG)
        return self.settings(CONFIG)

    def weight_files(self) -> list[str]:
        """The one safetensors file of the model, or all of its shards."""
        if self.has(WEIGHTS):
            return [WEIGHTS]
        if not self.has(SHARD_INDEX):
            raise self._lacks(WEIGHTS)
        with reading(self.path(SHARD_INDEX)):
            return sorted({str(name) for name in self.settings(SHARD_INDEX)["weight_map"].values()})

    def adapter_file(self) -> str:
        if not self.has(ADAPTER_WEIGHTS):
            raise self._lacks(ADAPTER_WEIGHTS)
        return ADAPTER_WEIGHTS

    def _lacks(self, wanted: str) -> CheckpointError:
        files = self.files()
        configs = (f"/{CONFIG}", f"/{ADAPTER_CONFIG}")
        inner = [file.rpartition("/")[0] for file in files if file.endswith(configs)]
        pickles = sorted(filter(_PICKLE.fullmatch, files))
        if wanted == CONFIG and inner:
            last = max(inner, key=lambda name: (len(name), name))  # checkpoint-1000 follows -500
            verb = "Download and give" if self.revision else "Give"
            advice = f"Its models are in subfolders. {verb} one of them, such as {self.name}/{last}"
        elif any(file.lower().endswith(".gguf") for file in files):
            advice = GGUF_ADVICE
        elif wanted != CONFIG and pickles:
            advice = (
                f"Save the model as safetensors: {pickles[0]} is a pickle, "
                "which could run code and is never read"
            )
        else:
            advice = "Give a whole model, as transformers' save_pretrained writes it"
        return CheckpointError(f"{self.name} has no {wanted}. {advice}")
