"""The CUDA back end as the engine sees it.

A step is two graphs, each after one copy: the pass, and the sampler. Between them the host makes
the draws, while the device works. One copy brings the results back.
"""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from inkstream.backends.cuda import messages
from inkstream.backends.cuda.gpu import Gpu, preparing
from inkstream.backends.cuda.messages import Bucket
from inkstream.backends.cuda.operations import Operations, Rows
from inkstream.backends.cuda.tuning import Tuning
from inkstream.backends.decoder import Decoder
from inkstream.backends.interface import Capacity, Step
from inkstream.backends.packed_draws import pack_draws, unpack_results
from inkstream.backends.pooling import output_rows, pool
from inkstream.sampling.draw import Drawn
from inkstream.spec import ModelSpec

KV_SHARE = 0.8
"""Of the memory that weights and buffers leave free. Graphs and other programs get the rest."""
SCORED_TOKENS = 32
"""Each draw of a step takes two float32 rows of the vocabulary, which is most of the scratch."""


class CudaBackend:
    name = "triton"
    device = "cuda"
    precision = 16
    asynchronous = True
    speculation = None

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor],
        capacity: Capacity,
        gpu: Gpu,
        tuning: Tuning | None = None,
    ) -> None:
        self.context, self.vocab_size = spec.context, spec.vocab_size
        self._gpu, self._pooling = gpu, spec.pooling
        self._draw_count = 0
        capacity = replace(capacity, scored_tokens=SCORED_TOKENS)
        self.buckets = buckets = messages.all_buckets(capacity.max_rows, spec.context)
        with preparing(), gpu.active():
            self._ops = ops = Operations(gpu, spec, capacity, tuning or Tuning())
            self._decoder, self.matrices = Decoder(ops, spec, weights), ops.matrices
            # The inputs say that no row is real, so these passes touch nothing.
            for part in self._parts(buckets[-1]):
                part()  # makes every buffer, and the pool is sized from what is left
            page_bytes = ops.layout.page_bytes
            self.capacity = capacity = replace(capacity, state_pages=ops.layout.pages)
            self.pages = capacity.pages(spec.context, page_bytes, int(KV_SHARE * gpu.free_bytes()))
            ops.allocate_pool(self.pages)
            gc.collect()  # an old graph that is collected during a capture would spoil it
            self._graphs = {each: [*map(gpu.record, self._parts(each))] for each in buckets}
        gpu.finish()

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        gpu, ops = self._gpu, self._ops
        bucket, words = messages.pack_inputs(step.spans, step.drawn_rows, ops.block_rows)
        with gpu.active():
            for copy in step.copies:
                gpu.copy_rows(ops.whole_pages, *self._upload(torch.tensor(copy, device="cpu")))
            gpu.upload(words, ops.inputs[: len(words)])
            self._graphs[bucket][0]()
        if step.make_draws:
            step.make_draws()
        self._draw_count = len(step.draws)
        with gpu.active():
            if pooling := self._pooling:
                rows = gpu.download(self._outputs.values[: output_rows(pooling, step)])
                return lambda: pool(pooling, step, rows().numpy())
            records, extras = pack_draws(step)
            words = messages.pack_records(records, self._upload_extras(extras) if extras else 0)
            gpu.upload(words, ops.draws[: len(words)])
            self._graphs[bucket][1]()
            results = gpu.download(ops.results[: self._draw_count])
        return lambda: unpack_results(step, results().numpy())

    def logits(self) -> Tensor:
        self._gpu.finish()
        return self._outputs.values[: self._draw_count].to("cpu", copy=True)

    def close(self) -> None:
        """Gives all its memory back to torch, whoever still holds this object."""
        self._gpu.finish()
        self._graphs.clear()
        self.matrices.clear()
        del self._ops, self._decoder, self._outputs

    def _parts(self, bucket: Bucket) -> list[Callable[[], None]]:
        """What becomes a bucket's graphs. An embedding model has no sampler."""

        def run_pass() -> None:
            self._ops.select(bucket)
            self._outputs: Rows = self._decoder.forward()

        return [run_pass] if self._pooling else [run_pass, lambda: self._ops.draw(self._outputs)]

    def _upload_extras(self, extras: bytearray) -> int:
        """Once these are dropped, torch gives their memory only to later work on the stream."""
        self._extras = self._upload(torch.frombuffer(extras, dtype=torch.int32))
        return self._extras.data_ptr()

    def _upload(self, source: Tensor) -> Tensor:
        target = torch.empty_like(source, device=self._gpu.device)
        self._gpu.upload(source, target)
        return target
