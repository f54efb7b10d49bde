"""Gives a program its memory and threads, behind the step interface."""

import itertools
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeforge.runtime.backend import Floats, Integers, Step, cache_names
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.cpu import records, stages
from moeforge.runtime.cpu.attention import head_layout, scratch_bytes
from moeforge.runtime.cpu.program import LANES, Op
from moeforge.runtime.cpu.records import Records
from moeforge.runtime.forks import after_fork
from moeforge.runtime.host import default_threads, rows_that_fit, untouched_zeros
from moeforge.runtime.weight_file import map_weights

Place = tuple[int, int, int]  # address, stride and fan


class KernelBackend:
    def __init__(self, bundle: Bundle, max_rows: int, threads: int | None) -> None:
        self._size = size = bundle.manifest.dimensions
        program = json.loads(bundle.read(bundle.manifest.plan.graph))
        head = head_layout(size.context, size.head_size)
        self.rows = rows_that_fit(max_rows, 2 * size.layers * size.kv_heads * head.itemsize)
        self._most_tokens = tokens = max(bundle.manifest.plan.chunk, self.rows)

        # The kernels know these only by address, so they must live as long as the backend.
        self._weights = map_weights(bundle.folder)
        self._cache = untouched_zeros((2 * size.layers, self.rows, size.kv_heads), head)
        self._buffers = [untouched_zeros((tokens, b["fan"], b["row_bytes"]), np.uint8) for b in program["buffers"]]
        self._scratch = untouched_zeros(
            (threads or default_threads(), scratch_bytes(size.context, size.head_size) + 4 * size.experts), np.uint8
        )

        places: dict[int | str, Place] = {name: (w.data.ctypes.data, 0, 1) for name, w in self._weights.items()}
        for name, cache in zip(cache_names(size.layers), self._cache, strict=True):
            places[name] = (cache.ctypes.data, cache.strides[0], 1)
        for number, buffer in enumerate(self._buffers):
            places[number] = (buffer.ctypes.data, buffer.shape[2], buffer.shape[1])
        instructions = _link(program["instructions"], places)
        table = np.zeros((4, max(tokens * size.top_k, tokens, size.experts)), np.int64)
        self._stages = _stages(instructions["op"])
        self._program = (instructions, table, np.array([own.ctypes.data for own in self._scratch]))
        self._outputs = {
            name: self._buffers[output["place"]][:, 0].view(np.float32)[:, : output["width"]]
            for name, output in program["outputs"].items()
        }
        self._start_workers()
        after_fork(self, KernelBackend._start_workers)
        self._next_begun = np.zeros(1, np.int64)
        self._work(self._stages[:0], np.empty(1, records.TOKEN), 1, np.arange(1))  # compiles, or loads from the cache

    def run(self, step: Step) -> dict[str, Floats]:
        rows, length = step.input_ids.shape
        tokens = np.empty((rows, length), records.TOKEN)
        tokens["id"] = step.input_ids
        tokens["row"] = np.arange(step.first_row, step.first_row + rows)[:, None]
        tokens["position"] = step.past_lengths[:, None] + np.arange(length)
        self._expect_in_bounds(tokens)
        wanted = np.arange(tokens.size) if step.detailed else np.arange(length - 1, tokens.size, length)

        self._work(self._stages, tokens.ravel(), length, wanted)
        return {
            name: self._outputs[name][: len(wanted)].copy().reshape(shape)
            for name, shape in step.output_shapes(self._size).items()
        }

    def move_row(self, source: int, destination: int, length: int) -> None:
        for part in self._live_parts(length):
            for cache in part:  # NumPy would copy all layers aside first, since they seem to overlap
                cache[destination] = cache[source]

    def clear_row(self, row: int, length: int) -> None:
        for part in self._live_parts(length):
            part[:, row] = 0

    def _start_workers(self) -> None:
        self._workers = ThreadPoolExecutor(max(1, len(self._scratch) - 1), "moeforge")

    def _work(self, to_run: Records, tokens: Records, length: int, wanted: Integers) -> None:
        threads = len(self._scratch)
        counters = stages.new_counters(len(to_run), threads, len(tokens))
        begun, self._next_begun = self._next_begun, np.zeros(1, np.int64)
        arguments = (*self._program, to_run, tokens, length, wanted, counters, begun, self._next_begun)
        try:
            for thread in range(1, threads if len(to_run) else 0):
                self._workers.submit(stages.work, *arguments, thread)
        finally:  # even if interrupted: the workers must not outlive the memory that they work on
            stages.work(*arguments, 0)

    def _live_parts(self, length: int) -> list[NDArray[Any]]:
        return [self._cache[part][:, :, :, : -(-length // LANES)] for part in ("scales", "codes")]

    def _expect_in_bounds(self, tokens: Records) -> None:
        """The kernels check nothing."""
        fields = tokens.view(np.uint64).reshape(-1, 3)  # a negative number becomes a huge one
        limits = (self._size.vocabulary, self.rows, self._size.context)
        if not 0 < tokens.size <= self._most_tokens or (fields >= limits).any():
            raise IndexError("The step's tokens, rows or positions lie outside the bundle's limits.")


def _link(instructions: Sequence[Mapping[str, Any]], places: Mapping[int | str, Place]) -> Records:
    linked = np.zeros(len(instructions), records.INSTRUCTION)
    for record, instruction in zip(linked, instructions, strict=True):
        record["op"] = Op[instruction["op"]]
        for name, operand in zip(records.OPERANDS, instruction["operands"], strict=False):
            address, stride, fan = places[operand["place"]]
            record[name] = (address + operand["offset"], stride, operand["width"], fan)
        for name, value in instruction["settings"].items():
            record[name] = value
    return linked


def _stages(ops: Integers) -> Records:
    """An instruction that reads other tokens than its own must wait for all of them."""
    across = np.isin(ops, (Op.PRODUCT, Op.ATTEND))
    pick = ops.tolist().index(Op.PICK)
    bounds = sorted({0, pick, len(ops), *np.flatnonzero(across), *np.flatnonzero(across) + 1})
    return np.array([(first, end, first >= pick) for first, end in itertools.pairwise(bounds)], records.STAGE)
