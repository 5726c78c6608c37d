"""The KV cache of the trainable `GPT`. It is allocated once and then written in place."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values, with room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._store: Tensor | None = None  # [2, B, H, capacity, D]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append [B, H, T, D] keys and values, and return all that are held."""
        batch, heads, count, size = keys.shape
        if self._store is None:
            self._store = keys.new_empty(2, batch, heads, self.capacity, size)
        if self._store.shape != (2, batch, heads, self.capacity, size):
            raise ValueError("the cache was filled by another model or another batch size")
        start, stop = self.length, self.length + count
        if stop > self.capacity:
            raise ValueError(f"{stop} positions do not fit a cache of {self.capacity}")
        self._store[0, :, :, start:stop] = keys
        self._store[1, :, :, start:stop] = values
        self.length = stop
        return self._store[0, :, :, :stop], self._store[1, :, :, :stop]


class KvCache:
    """What `model(ids, cache)` continues from. It holds for one model and one prefix only.

    `capacity` is the number of positions to make room for: by default, the whole context.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = capacity
        self.layers: list[LayerCache] = []

    @property
    def length(self) -> int:
        """The number of positions held."""
        return self.layers[0].length if self.layers else 0

    def bind(self, layers: int, context: int) -> list[LayerCache]:
        """The caches for a model of this many layers, made on first use."""
        if not self.layers:
            self.layers = [LayerCache(self.capacity or context) for _ in range(layers)]
        if len(self.layers) != layers:
            raise ValueError(f"the cache has {len(self.layers)} layers but the model has {layers}")
        return self.layers

    def clear(self) -> None:
        """Forget every position and keep the memory."""
        for layer in self.layers:
            layer.length = 0
