"""`export`: from MODEL to one float32 ONNX file that stock runtimes can load."""

import os
from pathlib import Path

import onnx_ir as ir

from moeforge.export.save import write_weights
from moeforge.export.trace import trace
from moeforge.pipeline.building import MAX_CONTEXT
from moeforge.pipeline.opening import open_source
from moeforge.pipeline.source import find_source
from moeforge.pipeline.threads import limited_threads
from moeforge.pipeline.workspace import workspace_for
from moeforge.runtime.progress import Progress, no_progress

GRAPH = "model.onnx"


def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, progress: Progress = no_progress) -> Path:
    """Writes model.onnx and its weights into the folder `output`, and returns the path of model.onnx."""
    source = find_source(model)
    with limited_threads(None), workspace_for(Path(output), "export") as workspace:
        checkpoint = open_source(source, workspace.scratch, progress)
        progress("Tracing")
        traced = trace(checkpoint, min(checkpoint.architecture.spec.max_positions, MAX_CONTEXT))
        write_weights(traced, workspace.staging / f"{GRAPH}.data", progress("Writing weights"))
        ir.save(traced, workspace.staging / GRAPH)
        workspace.publish()
    return Path(output, GRAPH)
