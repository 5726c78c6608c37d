"""The tuned GPU back end: float16 weights, float32 sums, and steps that replay CUDA graphs.

`operations` turns the inference pass into launches of `kernels`, which `backend` records once for
each bucket of step sizes. `messages` is what crosses the bus, and `gpu` holds every call to CUDA:
all the rest also runs on CPU tensors, under Triton's interpreter. `probe` says whether a GPU can be
used, and `start` builds the back end on it and has `self_check` judge its graphs.
"""
