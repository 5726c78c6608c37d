"""Whether this machine has a GPU, and what keeps it from being used.

Nothing here imports torch or Triton until a GPU has been found.
"""

import ctypes
import os
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

DEVICE_FILES = Path("/dev")
DRIVER_LIBRARY = "libcuda.so.1"
PYTHON_HEADER = Path(sysconfig.get_path("include"), "Python.h")
OLDEST_CAPABILITY = (8, 0)
OLDEST_DRIVERS = {12: 525, 13: 580}
"""For each major version of CUDA."""
OLDER_BUILD = "install torch's build for CUDA 12.6 (in Docker, --build-arg CUDA=12.6)"


def gpu_present() -> bool:
    """Whether there is an NVIDIA GPU, usable or not, that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A broken driver still leaves its files, and WSL has a working driver without them.
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    driver = _load_driver()
    return driver is not None and driver.cuInit(0) == 0


def torch_obstacle() -> str | None:
    """Why torch cannot compute on the GPU, and the remedy."""
    if not gpu_present():
        return "no NVIDIA GPU was found. In Docker, add --gpus all"
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    if obstacle := _driver_obstacle(torch.version.cuda):
        return obstacle
    try:
        with warnings.catch_warnings(action="ignore"):  # they would repeat the error at length
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if "no kernel image" in str(error):
            old = torch.cuda.get_device_capability() < OLDEST_CAPABILITY
            remedy = f"Set precision to 32 and {OLDER_BUILD}" if old else "Install a newer build"
            return f"torch for CUDA {torch.version.cuda} has no code for {_card()}. {remedy}"
        cause = first_line(error)
        return f"CUDA {torch.version.cuda} does not start ({cause}). Check the NVIDIA driver"
    return None


def triton_obstacle() -> str | None:
    """Why the kernels cannot run on a GPU that torch can use, and the remedy."""
    import torch

    if torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
        return f"{_card()} is older than Ampere, which the kernels need. Set precision to 32"
    if find_spec("triton") is None:
        return "Triton is not installed. Install torch's CUDA build for Linux, which brings it"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, or set CC"
    if not PYTHON_HEADER.exists():
        return f"Triton needs {PYTHON_HEADER}. Install Python's development files"
    import triton

    cache = Path(triton.knobs.cache.dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache).close()
    except OSError as error:
        return f"Triton cannot write to {cache} ({error.strerror}). Set TRITON_CACHE_DIR"
    try:
        triton.runtime.driver.active.get_current_target()  # builds its launcher, and loads it
    except Exception as error:  # from an assertion, the compiler or the loader
        return (
            f"Triton does not start ({first_line(error)}). Put the folder of {DRIVER_LIBRARY} on "
            f"LD_LIBRARY_PATH and let programs run from {cache}"
        )
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _driver_obstacle(built_for: str) -> str | None:
    driver, version = _load_driver(), ctypes.c_int()
    if driver is None:
        return (
            f"the NVIDIA driver's {DRIVER_LIBRARY} was not found. Put its folder on "
            "LD_LIBRARY_PATH (in Docker, use --gpus and not --device)"
        )
    driver.cuDriverGetVersion(ctypes.pointer(version))
    major, minor = divmod(version.value // 10, 100)
    needed = int(built_for.partition(".")[0])
    if major >= needed:
        return None
    remedy = "Update it"
    if needed in OLDEST_DRIVERS:
        remedy += f" to {OLDEST_DRIVERS[needed]} or later"
    if major == 12:
        remedy += f", or {OLDER_BUILD}"
    return f"the NVIDIA driver runs CUDA {major}.{minor}, and torch needs {built_for}. {remedy}"


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None


def _card() -> str:
    import torch

    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
