"""The host's side of every GPU target: which graph runs a step, and where each of its tensors lies."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from moeforge.runtime.backend import Floats, Step, cache_names
from moeforge.runtime.device import Buffer, Device, Program, Stripes
from moeforge.runtime.manifest import Dimensions, Manifest

# Makes every row of a cache start at a multiple of 256 bytes, as TensorRT asks of each tensor.
CAPACITY_MULTIPLE = 128
CACHE_ITEM_BYTES = {"BFLOAT16": 2, "FLOAT16": 2, "FLOAT": 4}


class GpuBackend:
    def __init__(
        self,
        manifest: Manifest,
        device: Device,
        programs: Mapping[str, Program],
        cache_type: str,
        max_rows: int,
        spare_bytes: int,
    ) -> None:
        """Allocates all that any step needs. The cache takes the rows that fit and leave `spare_bytes` free."""
        self._plan, self._size = manifest.plan, manifest.dimensions
        self._device = device
        self._programs = programs
        sizes = transfer_bytes(self._size, max(self._plan.chunk, max_rows))
        self._transfers = {name: device.allocate(size) for name, size in sizes.items()}

        self._cache_type = cache_type
        self._position_bytes = self._size.head_size * CACHE_ITEM_BYTES[cache_type]
        self._head_bytes = capacity(self._size.context) * self._position_bytes
        self._row_bytes = self._size.kv_heads * self._head_bytes
        names = cache_names(self._size.layers)
        self.rows = max(1, min(max_rows, (device.free_bytes() - spare_bytes) // (len(names) * self._row_bytes)))
        first = device.allocate(len(names) * self.rows * self._row_bytes)
        self._caches = {name: first + index * self.rows * self._row_bytes for index, name in enumerate(names)}

    def run(self, step: Step) -> dict[str, Floats]:
        rows, tokens = step.input_ids.shape
        shape = (rows, self._size.kv_heads, capacity(self._size.context), self._size.head_size)
        offset = step.first_row * self._row_bytes
        inputs = {name: Buffer(first + offset, self._cache_type, shape) for name, first in self._caches.items()}
        outputs = {f"updated_{name}": cache for name, cache in inputs.items()}  # the same memory: in place

        for name, array in step.inputs().items():
            self._device.upload(self._transfers[name], np.ascontiguousarray(array))
            inputs[name] = Buffer(self._transfers[name], "INT64", array.shape)
        # The graph always writes the gate's evidence, which stays on the device unless it is wanted.
        wanted = step.output_shapes(self._size)
        written = replace(step, detailed=True).output_shapes(self._size) | wanted
        outputs |= {name: Buffer(self._transfers[name], "FLOAT", shape) for name, shape in written.items()}

        self._programs[self._plan.graph_for(rows, tokens)].run(inputs, outputs)

        results = {name: np.empty(shape, np.float32) for name, shape in wanted.items()}
        for name, result in results.items():
            self._device.download(self._transfers[name], result)
        return results

    def move_row(self, source: int, destination: int, length: int) -> None:
        for first in self._caches.values():
            self._device.copy(first + source * self._row_bytes, first + destination * self._row_bytes, self._in(length))

    def clear_row(self, row: int, length: int) -> None:
        for first in self._caches.values():
            self._device.zero(first + row * self._row_bytes, self._in(length))

    def _in(self, length: int) -> Stripes:
        """The first `length` positions of each head in one row of one cache."""
        return Stripes(self._size.kv_heads, length * self._position_bytes, self._head_bytes)


def capacity(context: int) -> int:
    """The positions in a row of the cache."""
    return math.ceil(context / CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE


def transfer_bytes(size: Dimensions, tokens: int) -> dict[str, int]:
    """Room for each input and output but the caches, in any step of up to `tokens` tokens in all."""
    largest = Step(0, np.zeros((1, tokens), np.int64), np.zeros(tokens, np.int64), detailed=True)
    outputs = {name: 4 * math.prod(shape) for name, shape in largest.output_shapes(size).items()}
    return {name: array.nbytes for name, array in largest.inputs().items()} | outputs
