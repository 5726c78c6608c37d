"""From a model's name to its files, in a folder or on the Hugging Face hub.

A hub file is downloaded when it is first read, so a model that is refused costs no weights. The
cache keeps each commit's list of files, which tells a file that is absent from one not yet fetched.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from inkstream.checkpoints.files import ADAPTER_CONFIG, CONFIG, current
from inkstream.checkpoints.repository import GGUF_ADVICE, Repository
from inkstream.errors import CheckpointError

PROBE_SECONDS = 3


class HubRepository(Repository):
    """One commit of a model on the hub. `folder` is its snapshot in the cache."""

    def __init__(self, name: str, folder: Path, files: list[str]) -> None:
        super().__init__(name, folder)
        self.revision = folder.name
        self._files = files

    def has(self, file: str) -> bool:
        return file in self._files

    def files(self) -> list[str]:
        return self._files

    def path(self, file: str) -> Path:
        if self.has(file) and not (self.folder / file).exists():
            bars = nullcontext() if file.endswith(".safetensors") else disable_progress_bars()
            with _explaining(self.name, f"{self.name}'s {file} is not in the cache"), bars:
                hf_hub_download(self.name.partition("@")[0], file, revision=self.revision)
        return self.folder / file


def locate(name: str | Path) -> Repository:
    """A folder, or a name on the hub with an optional `@revision`."""
    with suppress(OSError, RuntimeError):  # too long for a path, or in nobody's home
        if (folder := Path(name).expanduser()).is_dir():
            return Repository(str(folder), current(folder))
        if folder.exists():
            gguf = folder.suffix.lower() == ".gguf"
            advice = GGUF_ADVICE if gguf else f"Give the folder that holds {CONFIG}"
            raise CheckpointError(f"{folder} is a file. {advice}")
    with _explaining(str(name), f"{str(name)!r} is not a folder"):
        return _on_hub(str(name))


def _on_hub(name: str) -> HubRepository:
    repo, _, revision = name.partition("@")
    folder = _downloaded(repo, revision or None)
    if folder is None or (_listing(repo, folder) is None and _reachable(repo)):
        # This also caches the list of files. The client warns if no pattern matches, and every
        # repository has the last.
        patterns = [CONFIG, ADAPTER_CONFIG, ".gitattributes"]
        commit = folder.name if folder else revision or None
        with disable_progress_bars():
            folder = Path(snapshot_download(repo, revision=commit, allow_patterns=patterns))
    return HubRepository(name, folder, _listing(repo, folder) or Repository(name, folder).files())


def _downloaded(repo: str, revision: str | None) -> Path | None:
    """The cached snapshot, if it has weights. Only then is it kept to without asking the hub."""
    for file in (CONFIG, ADAPTER_CONFIG):
        config = try_to_load_from_cache(repo, file, revision=revision)
        if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
            return Path(config).parent
    return None


def _listing(repo: str, snapshot: Path) -> list[str] | None:
    """None if the snapshot was filled one file at a time, as transformers does it."""
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return None


def _reachable(repo: str) -> bool:
    with suppress(Exception):  # the hub's client lets its HTTP library's errors through
        HfApi().model_info(repo, timeout=PROBE_SECONDS)
        return True
    return False


@contextmanager
def _explaining(name: str, need: str) -> Iterator[None]:
    """Turn a failure of the hub's client into its cause and remedy. `need` is why it was asked."""
    try:
        yield
    except Exception as error:
        # The client reports most refusals as a miss in the cache, with the refusal as the cause.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        raise CheckpointError(_explain(name, need, cause)) from error


def _explain(name: str, need: str, error: Exception) -> str:
    repo, _, revision = name.partition("@")
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if isinstance(error, GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at huggingface.co/{repo}, "
            "and set HF_TOKEN to a token of that account"
        )
    if isinstance(error, RevisionNotFoundError):
        return f"{repo} has no revision {revision or 'main'!r}. Give a branch, a tag or a commit"
    if isinstance(error, HFValidationError | RepositoryNotFoundError):
        return (
            f"{name!r} is neither a folder nor a model on huggingface.co. "
            "Check the name, and set HF_TOKEN if the model is private"
        )
    if status == 429:
        return (
            f"huggingface.co's rate limit stopped the download of {name}. "
            "Wait a few minutes, or set HF_TOKEN for a higher limit"
        )
    if status in (401, 403):
        return (
            f"huggingface.co refused access to {name} (status {status}). "
            "Set HF_TOKEN to a valid token that may read it, gated models included"
        )
    if status is None and isinstance(error, OSError) and error.strerror:
        return (
            f"{name} cannot be stored in the cache ({error.strerror}). "
            "Make room, or set HF_HOME to another folder"
        )
    words = str(error).strip().partition("\n")[0]
    return f"{need}, and could not be downloaded from huggingface.co. Check the network ({words})"
