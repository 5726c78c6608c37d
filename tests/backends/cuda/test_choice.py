"""Choosing the device, on machines that are described to the probe."""

from pathlib import Path

import pytest
import torch

from inkstream.backends import choice
from inkstream.backends.choice import create_backend, resolve_device
from inkstream.backends.cuda import probe
from inkstream.errors import DeviceError
from inkstream.spec import spec_of
from tests.support.models import TINY, random_gpt


def old_driver(*_, **__):
    raise RuntimeError("The NVIDIA driver on your system is too old\nand more advice")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has a working GPU, until a test changes that."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(probe, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(probe, "PYTHON_HEADER", tmp_path)
    monkeypatch.setattr(probe, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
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
    assert resolve_device("auto") == "cpu"
    assert not caplog.records
    with pytest.raises(DeviceError, match="no NVIDIA GPU was found"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("change", "cause", "torch_can_use_it"),
    [
        ((torch.version, "cuda", None), "built without CUDA", False),
        ((torch, "ones", old_driver), "driver on your system is too old", False),
        ((torch.cuda, "get_device_capability", lambda: (7, 5)), "Tesla T4 is older", True),
        ((probe, "find_spec", lambda name: None), "Triton is not installed", True),
        ((probe.os, "environ", {"PATH": ""}), "needs a C compiler", True),
        ((probe, "PYTHON_HEADER", Path("absent/Python.h")), "development files", True),
    ],
    ids=["cpu-torch", "old-driver", "old-gpu", "no-triton", "no-compiler", "no-headers"],
)
def test_an_unusable_gpu_is_reported(machine, caplog, change, cause, torch_can_use_it):
    machine.setattr(*change)
    assert resolve_device("auto", needs_triton=True) == "cpu"
    assert cause in caplog.text
    with pytest.raises(DeviceError, match=cause) as refusal:
        resolve_device("cuda", needs_triton=True)
    assert "\n" not in str(refusal.value)
    assert (resolve_device("auto") == "cuda") == torch_can_use_it


def test_a_precision_that_the_device_lacks_is_refused(machine):
    machine.setitem(choice.PRECISIONS, "cuda", (32,))
    with pytest.raises(DeviceError, match=r"no precision 16\. Set it to 32, or device to"):
        create_backend(spec_of(TINY), {}, precision=16)


def test_running_out_of_device_memory_names_the_remedy(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(choice, "ReferenceBackend", out_of_memory)
    with pytest.raises(DeviceError, match="Lower kv_cache_mb"):
        create_backend(spec_of(TINY), random_gpt().state_dict(), precision=32)
