"""Writes a model and its weights, one piece of a weight at a time."""

from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

ALIGNMENT = 4096  # so that a runtime can map any large tensor straight from the file
SMALL_TENSOR_BYTES = 64  # shapes and scalars stay in the graph, where shape inference can read them


def write_weights(
    model: ir.Model, file: Path, progress: Callable[[int, int], None], small_bytes: int = SMALL_TENSOR_BYTES
) -> None:
    """Moves the model's initializers into `file`; the model then refers to them there."""
    total = sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value is not None)
    # A thread for each weight scales better than torch's own threads do on such small pieces.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # onnx-ir 1.0, which a GPU machine may come with, has none of these. The `triton` target can do without.
    tuning: dict[str, Any] = {"alignment": ALIGNMENT, "align_threshold": 0, "max_workers": threads}
    try:
        ir.external_data.unload_from_model(
            model,
            file.parent,
            file.name,
            size_threshold_bytes=small_bytes,
            callback=lambda _, started: progress(min(started.offset, total), total),
            **tuning if "alignment" in signature(ir.external_data.unload_from_model).parameters else {},
        )
    finally:
        torch.set_num_threads(threads)
    progress(total, total)
