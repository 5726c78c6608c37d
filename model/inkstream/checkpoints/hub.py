"""From a model's name to a folder on this machine."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from inkstream.checkpoints.files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SHARD_INDEX,
    TOKENIZER,
    TOKENIZER_CONFIG,
    weight_files,
)
from inkstream.errors import CheckpointError

SMALL_FILES = [
    CONFIG,
    TOKENIZER,
    SHARD_INDEX,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
]


def locate(name: str | Path, vet: Callable[[Path], object] | None = None) -> Path:
    """A folder as it is; a hub model from the cache if it is all there, or else downloaded.

    `vet` sees the small files first, and can refuse a model before its weights are fetched.
    Without it, no weights are fetched.
    """
    with suppress(OSError, RuntimeError):  # too long for a path, or in nobody's home
        if (folder := Path(name).expanduser()).is_dir():
            return folder
        if folder.exists():
            raise CheckpointError(f"{folder} is a file. Give the folder that holds {CONFIG}")
    try:
        return _cached(str(name), vet is not None) or _download(str(name), vet)
    except GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN"
        ) from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{str(name)!r} is neither a folder nor a model on huggingface.co. Check the name"
        ) from error
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{str(name)!r} is not a folder, and could not be downloaded from huggingface.co. "
            f"Check the name and the network ({cause})"
        ) from error


def _cached(name: str, with_weights: bool) -> Path | None:
    config = try_to_load_from_cache(name, CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = weight_files(folder) if with_weights else []
    whole = all(path.exists() for path in [folder / TOKENIZER, *weights])
    return folder if whole else None


def _download(name: str, vet: Callable[[Path], object] | None = None) -> Path:
    with disable_progress_bars():
        folder = Path(snapshot_download(name, allow_patterns=SMALL_FILES))
    if vet is None:
        return folder
    vet(folder)
    for path in weight_files(folder):
        with suppress(RemoteEntryNotFoundError):  # reading the folder names what is missing
            hf_hub_download(name, path.name, revision=folder.name)  # with a progress bar
    return folder
