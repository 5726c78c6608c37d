"""Where a model's files come from: one repository, or an adapter's on top of its base's."""

from dataclasses import dataclass
from pathlib import Path

from inkstream.checkpoints.files import ADAPTER_CONFIG, CONFIG, SHARD_INDEX, WEIGHTS
from inkstream.checkpoints.hub import locate
from inkstream.checkpoints.repository import Repository
from inkstream.errors import CheckpointError


@dataclass(frozen=True)
class Source:
    base: Repository
    adapter: Repository | None = None

    @property
    def repositories(self) -> list[Repository]:
        """In the order in which their files count."""
        return [self.adapter, self.base] if self.adapter else [self.base]

    def having(self, file: str) -> Repository:
        """The adapter if it has `file`, or else the base."""
        return self.adapter if self.adapter and self.adapter.has(file) else self.base


def locate_model(name: str | Path) -> Source:
    given = locate(name)
    if not given.has(ADAPTER_CONFIG):
        return Source(given)
    if given.has(CONFIG) and (given.has(WEIGHTS) or given.has(SHARD_INDEX)):
        return Source(given, given)
    return Source(_base_of(given), given)


def _base_of(adapter: Repository) -> Repository:
    settings = adapter.settings(ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    try:
        if not name or not isinstance(name, str):
            raise CheckpointError("it names none")
        base = locate(f"{name}@{revision}" if revision and not Path(name).is_dir() else name)
        if base.has(ADAPTER_CONFIG):
            raise CheckpointError(f"{name} is an adapter too. Merge that one into its own base")
        if base.config().get("quantization_config"):
            raise CheckpointError(f"{name} is quantised. Use the model that it was made from")
    except CheckpointError as error:
        raise CheckpointError(
            f"the base of the adapter {adapter.name}, which is base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}, cannot be used: {error}"
        ) from error
    return base
