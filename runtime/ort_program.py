"""Runs a graph on ONNX Runtime with every tensor bound in place: on CUDA, or on the CPU in a rehearsal."""

from collections.abc import Mapping

import onnxruntime as ort

from moeforge.runtime.device import Buffer

ONNX_TYPES = {"FLOAT": 1, "UINT8": 2, "INT8": 3, "INT64": 7, "FLOAT16": 10, "BFLOAT16": 16, "INT4": 22}


class OrtProgram:
    def __init__(self, session: ort.InferenceSession, device_type: str, weights: Mapping[str, Buffer]) -> None:
        """`weights` are for a graph that takes its weights as inputs."""
        self._session = session
        self._device_type = device_type
        self._binding = session.io_binding()
        self._bound: tuple[Mapping[str, Buffer], Mapping[str, Buffer]] | None = None
        self._bind(weights, {})

    def run(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        if self._bound != (inputs, outputs):
            self._bind(inputs, outputs)
        self._session.run_with_iobinding(self._binding)

    def _bind(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        for bind, buffers in ((self._binding.bind_input, inputs), (self._binding.bind_output, outputs)):
            for name, buffer in buffers.items():
                bind(name, self._device_type, 0, ONNX_TYPES[buffer.dtype], buffer.shape, buffer.address)
        self._bound = inputs, outputs
