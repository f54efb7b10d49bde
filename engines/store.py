"""Writes a lowered model's weights into the bundle."""

import json

import onnx_ir as ir

from moeforge.engines.job import Job
from moeforge.export.save import SMALL_TENSOR_BYTES, write_weights
from moeforge.runtime.weight_file import WEIGHT_INDEX, WEIGHTS


def store_weights(model: ir.Model, job: Job, small_bytes: int = SMALL_TENSOR_BYTES) -> None:
    write_weights(model, job.folder / WEIGHTS, job.progress("Writing weights"), small_bytes)
    index = {
        name: {
            "dtype": tensor.dtype.name,
            "shape": tensor.shape.numpy(),
            "offset": tensor.offset,
            "length": tensor.length,
        }
        for name, value in model.graph.initializers.items()
        if isinstance(tensor := value.const_value, ir.ExternalTensor)
    }
    (job.folder / WEIGHT_INDEX).write_text(json.dumps(index), "utf-8")
