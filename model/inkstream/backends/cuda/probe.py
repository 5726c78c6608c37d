"""Whether this machine has a GPU, and what keeps it from being used. Needs no Triton."""

import os
import shutil
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

DEVICE_FILES = Path("/dev")
PYTHON_HEADER = Path(sysconfig.get_path("include"), "Python.h")
OLDEST_CAPABILITY = (8, 0)


def gpu_present() -> bool:
    """Whether there is an NVIDIA GPU, usable or not, that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A broken driver still leaves its files, and WSL has a working driver without them.
    with warnings.catch_warnings(action="ignore"):  # `torch_obstacle` reports a broken driver
        return any(DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.is_available()


def torch_obstacle() -> str | None:
    """Why torch cannot compute on the GPU, and the remedy."""
    if not gpu_present():
        return "no NVIDIA GPU was found. In Docker, add --gpus all"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return f"CUDA {torch.version.cuda} does not start ({cause}). Check the NVIDIA driver"
    return None


def triton_obstacle() -> str | None:
    """Why the kernels cannot run on a GPU that torch can use, and the remedy."""
    if torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
        name = torch.cuda.get_device_name()
        return f"{name} is older than Ampere, which the kernels need. Set precision to 32"
    if find_spec("triton") is None:
        return "Triton is not installed. Install torch's CUDA build for Linux, which brings it"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, or set CC"
    if not PYTHON_HEADER.exists():
        return f"Triton needs {PYTHON_HEADER}. Install Python's development files"
    return None
