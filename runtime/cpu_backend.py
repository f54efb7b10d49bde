"""Runs a bundle's graph on ONNX Runtime's CPU provider."""

import math
import os
from pathlib import Path

import numpy as np
import onnxruntime as ort

from moeforge.runtime.backend import Floats, Step, cache_names
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.host import default_threads, rows_that_fit, untouched_zeros
from moeforge.runtime.manifest import Manifest


class CpuBackend:
    def __init__(self, manifest: Manifest, session: ort.InferenceSession, max_rows: int) -> None:
        self._manifest = manifest
        self._session = session
        self._bindings: dict[tuple[int, int, bool], ort.IOBinding] = {}

        size = manifest.dimensions
        row_shape = (size.kv_heads, size.context, size.head_size)
        row_bytes = 2 * size.layers * math.prod(row_shape) * np.float32().itemsize
        self.rows = rows_that_fit(max_rows, row_bytes)
        self._cache = untouched_zeros((2 * size.layers, self.rows, *row_shape), np.float32)

    def run(self, step: Step) -> dict[str, Floats]:
        rows = len(step.input_ids)
        key = (step.first_row, rows, step.detailed)
        if key not in self._bindings:
            self._bindings[key] = self._bind_cache(slice(step.first_row, step.first_row + rows))
        binding = self._bindings[key]

        inputs = step.inputs()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        shapes = step.output_shapes(self._manifest.dimensions)
        outputs = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        for name, output in outputs.items():
            binding.bind_output(name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
        self._session.run_with_iobinding(binding)
        return outputs

    def move_row(self, source: int, destination: int, length: int) -> None:
        for cache in self._cache:
            cache[destination, :, :length] = cache[source, :, :length]

    def clear_row(self, row: int, length: int) -> None:
        self._cache[:, row, :, :length] = 0

    def _bind_cache(self, rows: slice) -> ort.IOBinding:
        """Binds each cache as both input and output, which makes the kernels update it in place."""
        binding = self._session.io_binding()
        for name, cache in zip(cache_names(self._manifest.dimensions.layers), self._cache[:, rows], strict=True):
            memory = ("cpu", 0, np.float32, cache.shape, cache.ctypes.data)
            binding.bind_input(name, *memory)
            binding.bind_output(f"updated_{name}", *memory)
        return binding


def load_cpu_backend(bundle: Bundle, max_rows: int, threads: int | None) -> CpuBackend:
    session = open_session(bundle.folder / bundle.manifest.plan.graph, session_options(threads))
    return CpuBackend(bundle.manifest, session, max_rows)


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    return options


def open_session(graph: Path | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    # ONNX Runtime encodes a path as UTF-8 whatever the locale.
    source = os.fsencode(graph).decode() if isinstance(graph, Path) else graph
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
