"""How the kernels are compiled, and where the machine code is kept between runs."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import register_jitable

from inkstream.errors import DeviceError

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: it would let LLVM reorder sums. No reference counts: kernels never allocate.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _cache_folder() -> Path:
    """Named after every source that kernels draw on, since numba watches only one file."""
    package = Path(__file__).parents[3]
    shared = (
        "backends/interface.py",
        "backends/packed_draws.py",
        "sampling/draw.py",
        "sampling/noise.py",
    )
    sources = [*package.glob("backends/cpu/**/*.py"), *(package / name for name in shared)]
    digest = hashlib.blake2b(b"".join(map(Path.read_bytes, sorted(sources))), digest_size=8)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "inkstream" / f"cpu-kernels-{digest.hexdigest()}"


CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    """A function that other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel that melts into its callers, so that its vectors stay in registers."""
    compiler = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    return cast(Function, compiler(function))


def shared(function: Function) -> Function:
    """A plain function that kernels can call too."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It releases the GIL, and is compiled once per machine."""
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE_FOLDER)
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))
    except RuntimeError as error:
        raise DeviceError(
            f"cannot keep compiled kernels in {CACHE_FOLDER}. "
            "Set XDG_CACHE_HOME to a writable folder"
        ) from error
    finally:
        numba.config.CACHE_DIR = users_folder


def is_compiled(entry: Any) -> bool:
    """Whether an entry point has been compiled, in this run or an earlier one."""
    return any(Path(entry.stats.cache_path).glob(f"*.{entry.__name__}-*.nbi"))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM. `definition` maps argument types to (signature, emitter)."""
    return cast(Callable[..., Any], numba_intrinsic(definition))
