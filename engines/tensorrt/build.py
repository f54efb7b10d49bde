"""Builds a prefill and a decode engine."""

import json
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir

from moeforge.engines.errors import BuildError
from moeforge.engines.job import Job
from moeforge.engines.store import store_weights
from moeforge.engines.tensorrt.compile import Ranges
from moeforge.engines.tensorrt.lower import engine_graph, lower
from moeforge.runtime.manifest import Plan

CHUNK = 512
PREFILL, DECODE = "prefill.onnx", "decode.onnx"


def build_tensorrt(model: ir.Model, job: Job) -> Plan:
    size = job.dimensions
    chunk = min(CHUNK, size.context)
    # With more rows than this, gathering each row's experts reads more bytes than reading all once.
    decode_rows = min(job.max_batch, size.experts // size.top_k) if size.experts else job.max_batch

    lower(model, job.precision, size.context)
    store_weights(model, job)
    ir.save(engine_graph(model, "dense"), job.folder / PREFILL)
    ir.save(engine_graph(model, "sparse"), job.folder / DECODE)

    one = (1, 1, 1)
    prompt: Ranges = {"rows": one, "tokens": (1, chunk, chunk), "wanted": (1, 1, chunk)}
    many_rows: Ranges = {"rows": (1, job.max_batch, job.max_batch), "tokens": one, "wanted": one}
    few_rows: Ranges = {"rows": (1, 1, decode_rows), "tokens": one, "wanted": one}
    advance = job.progress("Compiling engines")
    advance(0, 2)
    _compile(job, job.folder / PREFILL, [prompt, many_rows])
    advance(1, 2)
    _compile(job, job.folder / DECODE, [few_rows])
    advance(2, 2)
    return Plan(job.target.backend, chunk, PREFILL, DECODE, decode_rows)


def _compile(job: Job, graph: Path, profiles: list[Ranges]) -> str:
    order = {
        "graph": str(graph),
        "engine": str(graph.with_suffix(".engine")),
        "capability": job.target.capability,
        "profiles": profiles,
    }
    child = subprocess.run(
        [
            sys.executable,
            "-P",
            "-m",
            "moeforge.engines.tensorrt.compile",
        ],  # -P: ignore the user's own modules
        input=json.dumps(order),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if child.returncode:
        lines = child.stdout.splitlines()
        errors = [line for line in lines if line.startswith("[E]")] or lines[-1:]
        raise BuildError(f"TensorRT could not compile {graph.name}: {' '.join(errors[-3:])}")
    if unused := [line for line in child.stdout.splitlines() if "Unused Input" in line]:
        raise BuildError(f"TensorRT ignores an input of {graph.name}, so its results would be wrong: {unused[0]}")
    return child.stdout
