"""Choosing the device, on machines that are described to the probe."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from inkstream.backends import choice
from inkstream.backends.choice import create_backend, resolve_device
from inkstream.backends.cuda import probe
from inkstream.errors import DeviceError
from inkstream.spec import spec_of
from tests.support.models import TINY, random_gpt, tiny_model

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def driver_for(cuda_version, init_status=0):
    """Stands for the loading of libcuda."""

    def write_version(pointer):
        pointer[0] = cuda_version

    return lambda: SimpleNamespace(cuInit=lambda _: init_status, cuDriverGetVersion=write_version)


def triton_driver(get_current_target):
    return SimpleNamespace(active=SimpleNamespace(get_current_target=get_current_target))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has a working GPU, until a test changes that."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(probe, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(probe, "PYTHON_HEADER", tmp_path)
    monkeypatch.setattr(probe, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(probe, "_load_driver", driver_for(13000))
    monkeypatch.setattr(triton.runtime, "driver", triton_driver(lambda: None))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CC", "gcc")
    return monkeypatch


def test_auto_takes_a_working_gpu_and_cpu_leaves_it(machine):
    assert resolve_device("auto", needs_triton=True) == resolve_device("cuda") == "cuda"
    assert resolve_device("cpu") == "cpu"


@pytest.mark.parametrize("hidden", [False, True], ids=["absent", "hidden"])
def test_without_a_gpu_auto_is_quiet_and_cuda_is_refused(machine, tmp_path, caplog, hidden):
    if hidden:
        machine.setenv("CUDA_VISIBLE_DEVICES", "")
    else:
        (tmp_path / "nvidia0").unlink()
        machine.setattr(probe, "_load_driver", driver_for(13000, init_status=100))
    assert resolve_device("auto") == resolve_device("auto", falls_back=False) == "cpu"
    assert not caplog.records
    with pytest.raises(DeviceError, match="no NVIDIA GPU was found"):
        resolve_device("cuda")


def test_a_working_driver_shows_a_gpu_that_has_no_device_file(machine, tmp_path):
    (tmp_path / "nvidia0").unlink()
    assert resolve_device("auto") == "cuda"


def test_looking_for_a_gpu_needs_no_torch():
    program = (
        f"import sys, {probe.__name__} as p; p.gpu_present(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


NO_CODE = RuntimeError("CUDA error: no kernel image is available for execution on the device")
NO_LIBRARY = AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up")
FAULTS = {
    "cpu-torch": ((torch.version, "cuda", None), "built without CUDA", False),
    "no-driver": ((probe, "_load_driver", lambda: None), "libcuda.so.1 was not found", False),
    "old-driver": (
        (probe, "_load_driver", driver_for(12040)),
        "driver runs CUDA 12.4, and torch needs 13.0. Update it to 580 or later, or install",
        False,
    ),
    "busy": ((torch, "ones", raising(RuntimeError("is busy\nand advice"))), "is busy", False),
    "no-code": ((torch, "ones", raising(NO_CODE)), "no code for Tesla T4", False),
    "old-gpu": ((torch.cuda, "get_device_capability", lambda: (7, 5)), "older than Ampere", True),
    "no-triton": ((probe, "find_spec", lambda name: None), "Triton is not installed", True),
    "no-compiler": ((probe.os, "environ", {"PATH": ""}), "needs a C compiler", True),
    "no-headers": ((probe, "PYTHON_HEADER", Path("absent/Python.h")), "development files", True),
    "no-cache": ((triton.knobs, "cache", SimpleNamespace(dir=__file__)), "TRITON_CACHE_DIR", True),
    "no-launcher": (
        (triton.runtime, "driver", triton_driver(raising(NO_LIBRARY))),
        "Triton does not start .libcuda.so cannot found",
        True,
    ),
}


@pytest.mark.parametrize(("change", "cause", "torch_can_use_it"), FAULTS.values(), ids=FAULTS)
def test_an_unusable_gpu_is_reported(machine, caplog, change, cause, torch_can_use_it):
    machine.setattr(*change)
    assert resolve_device("auto", needs_triton=True) == "cpu"
    assert re.search(cause, caplog.text)
    with pytest.raises(DeviceError, match=cause) as refusal:
        resolve_device("cuda", needs_triton=True)
    with pytest.raises(DeviceError, match=cause):
        create_backend(spec_of(TINY), {}, cpu_fallback="off")
    assert "\n" not in str(refusal.value)
    assert (resolve_device("auto") == "cuda") == torch_can_use_it


@pytest.mark.parametrize(("setting", "chained"), [("auto", True), ("off", False)])
def test_dependent_launch_reaches_the_gpu(machine, setting, chained):
    machine.setattr("inkstream.backends.cuda.start.Gpu", lambda given: sys.exit(given))
    with pytest.raises(SystemExit) as reached:
        create_backend(spec_of(TINY), {}, dependent_launch=setting)
    assert reached.value.code is chained


def test_a_precision_that_the_device_lacks_is_refused(machine):
    machine.setitem(choice.PRECISIONS, "cuda", (32,))
    with pytest.raises(DeviceError, match=r"no precision 16\. Set it to 32, or device to"):
        create_backend(spec_of(TINY), {}, precision=16)


def test_a_model_that_was_loaded_in_inference_mode_answers(any_backend):
    with torch.inference_mode():
        model = tiny_model(**any_backend)
    with model:
        assert len(model.generate("a", max_new_tokens=2, ignore_eos=True).tokens) == 2


def test_running_out_of_device_memory_names_the_remedy(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("inkstream.backends.reference.ReferenceBackend", out_of_memory)
    with pytest.raises(DeviceError, match="Lower kv_cache_mb"):
        create_backend(spec_of(TINY), random_gpt().state_dict(), precision=32)
