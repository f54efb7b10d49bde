"""`gate`: holds a bundle against a reference."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch

from moeforge.engines.unpack import stored_weights
from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.criteria import Criteria, PathLike, read_criteria
from moeforge.gates.equalization import read_equalization
from moeforge.gates.gate import run_gate
from moeforge.gates.measure import Subject
from moeforge.gates.reference_cache import ReferenceCache
from moeforge.gates.report import Report
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.opening import open_source
from moeforge.pipeline.source import Source, find_source, weights_hash
from moeforge.pipeline.threads import limited_threads
from moeforge.runtime import Engine
from moeforge.runtime.backends import is_interpreted, load_backend
from moeforge.runtime.bundle import Bundle, open_bundle
from moeforge.runtime.caches import cache_folder
from moeforge.runtime.compatibility import own_gpu
from moeforge.runtime.cpu.program import CPU_KERNELS
from moeforge.runtime.manifest import Origin
from moeforge.runtime.progress import Progress, no_progress
from moeforge.runtime.trials import SCORING_ROWS


def gate(
    bundle: PathLike,
    *,
    reference: PathLike | None = None,
    text: PathLike | None = None,
    baseline: PathLike | None = None,
    budget: PathLike | None = None,
    threads: int | None = None,
    progress: Progress = no_progress,
) -> Report:
    """Returns the report whether or not it passed. `reference` defaults to the bundle's own source."""
    opened = open_bundle(Path(bundle))
    criteria = read_criteria(opened.manifest.recipe.precision, budget, text, baseline)
    source = find_source(reference) if reference else _own_source(opened.manifest.origin)
    with limited_threads(threads):
        return gate_bundle(opened, source, criteria, progress)


def gate_bundle(
    bundle: Bundle, source: Source, criteria: Criteria, progress: Progress, building: bool = False
) -> Report:
    # Logits and a converted checkpoint can be larger than memory, which often backs the usual temporary folder.
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    on_disk = cache_folder().is_dir() and os.access(cache_folder(), os.W_OK)
    with tempfile.TemporaryDirectory(dir=cache_folder() if on_disk else None) as folder:
        checkpoint = open_source(source, Path(folder), progress)
        source_hash = weights_hash(source, progress)
        engine, engine_runs = load_for_gate(bundle, progress, building)
        return gate_engine(engine, engine_runs, checkpoint, source_hash, criteria, progress, Path(folder))


def load_for_gate(bundle: Bundle, progress: Progress, building: bool = False) -> tuple[Engine, bool]:
    """Also says whether it is the real engine: one for an absent GPU is rehearsed or interpreted on the CPU."""
    progress("Loading the engine")
    engine_runs, recipe = runs_here(bundle, building), bundle.manifest.recipe
    rows, threads = recipe.max_batch if engine_runs else min(SCORING_ROWS, recipe.max_batch), torch.get_num_threads()
    # ONNX Runtime cannot rehearse our kernels, so without them at hand loading says what is missing.
    if engine_runs or recipe.target == "triton" or recipe.experts == "plugin":
        return Engine(bundle, load_backend(bundle, rows, threads, self_check=False)), engine_runs
    from moeforge.engines.rehearsal import load_rehearsal

    return Engine(bundle, load_rehearsal(bundle, rows, threads=threads)), False


def runs_here(bundle: Bundle, building: bool = False) -> bool:
    """Whether the gate must run the real engine. If that is then refused, the gate ends with the refusal.

    A build may be meant for a larger card of the same generation than the one that it runs beside.
    """
    if (needs := bundle.manifest.plan.gpu) is None:
        return True
    gpu = None if is_interpreted(bundle) else own_gpu(bundle)
    return gpu is not None and not (building and needs.memory_bytes > gpu.memory_bytes)


def gate_engine(
    engine: Engine,
    engine_runs: bool,
    checkpoint: Checkpoint,
    source_hash: str,
    criteria: Criteria,
    progress: Progress,
    scratch: Path | None = None,
) -> Report:
    arithmetic, folder = _arithmetic(engine.bundle, engine_runs), engine.bundle.folder
    cache = ReferenceCache(cache_folder() / "references", source_hash)
    subject = Subject(engine, stored_weights(folder), read_equalization(folder), arithmetic, checkpoint, cache, scratch)
    return run_gate(subject, criteria, engine_runs, progress)


def _arithmetic(bundle: Bundle, engine_runs: bool) -> str:
    manifest = bundle.manifest
    if gpu := manifest.plan.gpu:  # a CPU stands in with float32, but Triton's interpreter does have fp16
        return gpu.half if engine_runs or (gpu.half == "fp16" and is_interpreted(bundle)) else "fp32"
    if manifest.plan.backend != CPU_KERNELS:
        return "fp32"
    return "int12" if manifest.recipe.precision == "int4" and manifest.dimensions.experts else "int16"


def _own_source(origin: Origin) -> Source:
    if Path(origin.model).is_absolute() and not Path(origin.model).is_dir():
        raise PipelineError(f"The bundle's source, {origin.model}, is not here. Name it with --reference.")
    return find_source(origin.model, origin.revision)
