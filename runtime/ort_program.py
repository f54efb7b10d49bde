"""Runs a graph on ONNX Runtime with every tensor bound in place: on CUDA, or on the CPU in a rehearsal."""

from collections.abc import Callable, Mapping

import onnxruntime as ort

from moeforge.runtime.device import Buffer

ONNX_TYPES = {"FLOAT": 1, "UINT8": 2, "INT8": 3, "INT64": 7, "FLOAT16": 10, "BFLOAT16": 16, "INT4": 22}


class OrtProgram:
    def __init__(
        self,
        session: ort.InferenceSession,
        device_type: str,
        weights: Mapping[str, Buffer],
        options: ort.RunOptions | None = None,
    ) -> None:
        """`weights` are for a graph that takes its weights as inputs."""
        self._session, self._options = session, options
        self._device_type = device_type
        self._binding = session.io_binding()
        self._bound: dict[str, Buffer] = {}
        self._bind(self._binding.bind_input, weights)

    def run(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        self._bind(self._binding.bind_input, inputs)
        self._bind(self._binding.bind_output, outputs)
        self._session.run_with_iobinding(self._binding, self._options)

    def _bind(self, bind: Callable[..., None], buffers: Mapping[str, Buffer]) -> None:
        for name, buffer in buffers.items():
            # An input that ONNX Runtime chooses to read on the CPU, as it may integers, is copied only when bound.
            if self._bound.get(name) != buffer or buffer.dtype == "INT64":
                bind(name, self._device_type, 0, ONNX_TYPES[buffer.dtype], buffer.shape, buffer.address)
                self._bound[name] = buffer
