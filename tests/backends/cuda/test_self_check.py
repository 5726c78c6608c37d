"""The check at a start, on a stand-in for the kernels that can be given one fault at a time."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from msgspec import structs

pytest.importorskip("triton", reason="Triton exists only for Linux")

from inkstream.backends.cuda import messages, start
from inkstream.backends.cuda.self_check import DisagreementError, check_graphs
from inkstream.backends.interface import Capacity
from inkstream.backends.reference import ReferenceBackend
from inkstream.errors import DeviceError
from inkstream.spec import spec_of
from tests.support.embedding import tiny_embedder
from tests.support.families import tiny_family
from tests.support.models import TINY, random_gpt

CAPACITY = Capacity(max_batch=256, chunk_tokens=768)


class StandIn(ReferenceBackend):
    """The reference, with what the check uses of the CUDA back end. `fault` may spoil logits."""

    def __init__(self, spec, weights, capacity=CAPACITY, fault=None):
        self.matrices, self.ran, self._drawn, self._fault = [], [], [], fault
        self.buckets = messages.all_buckets(capacity.max_rows, spec.context)
        super().__init__(spec, weights, capacity, "cpu")

    def pack(self, name, weight, norm):
        self.matrices.append(weight.half())
        return self.matrices[-1].float()

    def linear(self, x, layer, residual=None):
        y = super().linear(x, layer, residual)
        return self._fault(y, self.ran[-1]) if layer.head and self._fault else y

    def launch(self, step):
        self.ran.append(messages.pack_inputs(step.spans, [], (1, 1))[0])
        spans = [
            structs.replace(span, tokens=list(map(self.known, span.tokens))) for span in step.spans
        ]
        self._drawn = drawn = super().launch(step._replace(spans=spans))()
        return lambda: drawn

    def known(self, token):
        return token if token >= 0 else self._drawn[-1 - token].token


class LosesPendingTokens(StandIn):
    def known(self, token):
        return max(token, 0)


class IgnoresNoiseKeys(StandIn):
    def launch(self, step):
        return super().launch(
            step._replace(draws=[structs.replace(each, key=0) for each in step.draws])
        )


def gpt(**changes):
    config = replace(TINY, **changes)
    return spec_of(config), random_gpt(config).state_dict()


@pytest.mark.parametrize(("context", "max_batch"), [(16, 256), (257, 256), (1024, 256), (1024, 8)])
def test_a_sound_back_end_passes_and_every_graph_has_run(context, max_batch):
    spec, weights = gpt(max_positions=context)
    backend = StandIn(spec, weights, replace(CAPACITY, max_batch=max_batch))
    check_graphs(backend, spec, weights)
    assert set(backend.ran) == set(backend.buckets)


@pytest.mark.parametrize(
    ("model", "capacity"),
    [
        (lambda: gpt(max_positions=1), CAPACITY),
        (lambda: gpt(dimension=2048, layers=1, mlp_dimension=8), Capacity(1, 32, kv_cache_mb=1)),
        (lambda: tiny_family("lfm2")[1:], Capacity(2, 14)),
        (lambda: tiny_family("gemma4_text")[1:], Capacity(2, 14)),
        (lambda: tiny_embedder("bert")[1:], Capacity(4, 300)),
    ],
    ids=["one-position", "small-pool", "states", "layer-inputs", "encoder"],
)
def test_the_check_fits_any_model_and_capacity(model, capacity):
    spec, weights = model()
    backend = StandIn(spec, weights, capacity)
    check_graphs(backend, spec, weights)
    assert backend.ran


def in_one_graph(spoil):
    return lambda logits, bucket: spoil(logits) if bucket == (128, True) else logits


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        (StandIn, in_one_graph(lambda y: y.roll(1, 1)), "up to 128 rows, its results are .* away"),
        (StandIn, in_one_graph(lambda y: y * torch.nan), "not finite"),
        (LosesPendingTokens, None, "away from float32's"),
        (IgnoresNoiseKeys, None, "the sampler gave"),
    ],
    ids=["wrong", "nan", "pending", "sampler"],
)
def test_a_fault_is_found(kind, fault, message):
    spec, weights = gpt()
    with pytest.raises(DisagreementError, match=message):
        check_graphs(kind(spec, weights, fault=fault), spec, weights)


def test_bits_that_change_with_the_bucket_get_a_warning(caplog):
    spec, weights = gpt()
    check_graphs(StandIn(spec, weights, fault=in_one_graph(lambda y: y * 1.001)), spec, weights)
    assert "may change with the load" in caplog.text


@pytest.mark.parametrize("chained", [True, False])
def test_a_start_that_fails_names_the_card_and_the_remedies(monkeypatch, chained):
    monkeypatch.setattr(start, "Gpu", lambda chained: SimpleNamespace(name="H9", chained=chained))
    monkeypatch.setattr(start, "CudaBackend", lambda *given: IgnoresNoiseKeys(*given[:3]))
    with pytest.raises(DeviceError, match=r"on H9: the sampler gave .* precision to 32") as refusal:
        start.start_backend(*gpt(), CAPACITY, dependent_launch=chained)
    assert ("dependent_launch to off" in str(refusal.value)) == chained


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), DeviceError),
        (torch.AcceleratorError("CUDA error: an illegal instruction was encountered"), DeviceError),
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
    ],
    ids=["triton", "torch", "memory"],
)
def test_a_drivers_error_is_blamed_on_the_kernels_unless_memory_ran_out(monkeypatch, error, raised):
    monkeypatch.setattr(start, "Gpu", lambda chained: SimpleNamespace(name="H9", chained=chained))
    monkeypatch.setattr(start, "CudaBackend", Mock(side_effect=error))
    with pytest.raises(raised) as refusal:
        start.start_backend(*gpt(), CAPACITY)
    assert str(error) in str(refusal.value)
