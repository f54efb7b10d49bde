"""Fills staging folders with bundles' files, gates them and publishes."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
from transformers import TokenizersBackend

from moeforge.engines.builders import compile_for_target, lower_for_target, lowering_key
from moeforge.engines.job import Job
from moeforge.export.checkpoint import Checkpoint
from moeforge.export.probes import PROBES
from moeforge.export.spec import DecoderSpec
from moeforge.export.tokenizer import end_tokens, load_tokenizer
from moeforge.export.trace import trace
from moeforge.gates.gate import Criteria
from moeforge.gates.passages import choose_passages
from moeforge.gates.report_files import write_reports
from moeforge.pipeline.commission import Commission
from moeforge.pipeline.errors import GateError
from moeforge.pipeline.gating import gate_engine, load_for_gate, runs_here
from moeforge.pipeline.opening import architecture_of, open_source
from moeforge.pipeline.resources import expect_room
from moeforge.pipeline.source import Source, weights_hash
from moeforge.pipeline.workspace import foreign_files
from moeforge.runtime import BundleError, Engine, RequestError
from moeforge.runtime.bundle import Bundle, hash_file
from moeforge.runtime.manifest import MANIFEST, Dimensions, Manifest, Origin, Plan
from moeforge.runtime.progress import Progress
from moeforge.runtime.self_check import EXPECTED, record_expected
from moeforge.runtime.tokenizer import CHAT_TEMPLATE, TOKENIZER

SAMPLE_PROMPT = "The three primary colours are"
SAMPLE_TOKENS = 24


@dataclass(frozen=True)
class Traced:
    """What all the bundles of one build start from."""

    checkpoint: Checkpoint
    tokenizer: TokenizersBackend | None
    origin: Origin
    dimensions: Dimensions
    model: ir.Model


@dataclass(frozen=True)
class Lowered:
    """Graphs and weights, which targets with the same lowering share."""

    folder: Path
    plan: Plan
    files: dict[str, str]  # name -> hash
    rehearsal: dict[str, Any] | None = None  # the manifest's record of their gate, once they have passed on the CPU


def assemble(source: Source, commissions: Sequence[Commission], progress: Progress) -> None:
    """Publishes each bundle as soon as it has passed."""
    expect_room(source, architecture_of(source).spec, commissions)
    checkpoint = open_source(source, commissions[0].workspace.scratch, progress)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.architecture.config)
    origin = Origin(source.model, source.revision, weights_hash(source, progress))
    dimensions = dimensions_of(checkpoint.architecture.spec, commissions[0].recipe.max_context)
    progress("Tracing")
    traced = Traced(checkpoint, tokenizer, origin, dimensions, trace(checkpoint, dimensions.context))

    lowerings: dict[object, Lowered] = {}
    for commission in commissions:
        recipe, folder = commission.recipe, commission.workspace.staging
        job = Job(folder, commission.target, recipe.precision, dimensions, recipe.max_batch, progress, recipe.experts)
        if lowered := lowerings.get(lowering_key(job)):
            _share(lowered.files, lowered.folder, folder)
        else:
            model = traced.model if commission is commissions[-1] else traced.model.clone()
            lowered = Lowered(folder, lower_for_target(model, job), _hashes(folder, {}))
        lowerings[lowering_key(job)] = _finish(traced, lowered, commission, job)


def _finish(traced: Traced, lowered: Lowered, commission: Commission, job: Job) -> Lowered:
    """Compiles, gates and publishes. Returns `lowered` as the next target can use it."""
    checkpoint, tokenizer, folder = traced.checkpoint, traced.tokenizer, job.folder
    config = checkpoint.architecture.config
    manifest = Manifest(
        model_type=config.model_type,
        origin=traced.origin,
        recipe=commission.recipe,
        dimensions=traced.dimensions,
        plan=compile_for_target(lowered.plan, job),
        end_tokens=end_tokens(checkpoint.folder, config, tokenizer),
        special_tokens=_write_tokenizer(tokenizer, folder) if tokenizer is not None else {},
        files=_hashes(folder, lowered.files),
        gate={},
    )

    # Until the gate has passed there is no manifest on disk, so nothing else can load these files.
    bundle, workspace = Bundle(folder, manifest), commission.workspace
    failed = workspace.output.with_name(f"{workspace.output.name}.failed")
    engine_runs = runs_here(bundle)
    if lowered.rehearsal and not engine_runs:
        gate = lowered.rehearsal  # it ran these very graphs and weights
        _share([EXPECTED], lowered.folder, folder)
    else:
        gate = _gate(bundle, checkpoint, commission, failed, job.progress)
    manifest = replace(manifest, files=_hashes(folder, manifest.files), gate=gate)
    (folder / MANIFEST).write_text(manifest.as_json(), "utf-8")
    workspace.publish()
    if failed.is_dir() and not foreign_files(failed):
        shutil.rmtree(failed)
    return replace(lowered, folder=workspace.output, rehearsal=None if engine_runs else gate)


def _gate(
    bundle: Bundle, checkpoint: Checkpoint, commission: Commission, failed: Path, progress: Progress
) -> dict[str, Any]:
    """Returns the manifest's record of a pass."""
    engine, engine_runs = load_for_gate(bundle, progress)
    sample = _sample(engine) if engine_runs else None
    if bundle.manifest.plan.gpu:
        progress("Recording outputs for the check at first load")
        passages = choose_passages(engine, checkpoint.architecture.spec, texts=None, brief=True)
        record_expected(engine, passages[0].tokens, bundle.folder)

    source_hash = bundle.manifest.origin.weights_hash
    report = gate_engine(engine, engine_runs, checkpoint, source_hash, Criteria(commission.budget), progress)
    if not report.passed:
        write_reports(report, bundle.folder)
        commission.workspace.publish(failed)
        raise GateError(report, failed)
    return report.headline() | {"budget": asdict(commission.budget), "sample": sample}


def _hashes(folder: Path, known: Mapping[str, str]) -> dict[str, str]:
    return {file.name: known.get(file.name) or hash_file(file) for file in sorted(folder.iterdir())}


def _share(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        try:
            (destination / name).hardlink_to(source / name)
        except OSError:  # a file system with no hard links
            shutil.copyfile(source / name, destination / name)


def dimensions_of(spec: DecoderSpec, max_context: int) -> Dimensions:
    sparse = spec.sparse_layers
    return Dimensions(
        vocabulary=spec.vocabulary,
        context=min(max_context, spec.max_positions),
        layers=len(spec.layers),
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        sparse_layers=len(sparse),
        experts=sparse[0].experts if sparse else 0,
        top_k=sparse[0].top_k if sparse else 0,
        probes=PROBES,
    )


def _write_tokenizer(tokenizer: TokenizersBackend, folder: Path) -> dict[str, str]:
    """Writes the tokenizer as transformers has set it up, and returns its special tokens by role."""
    (folder / TOKENIZER).write_bytes(tokenizer.backend_tokenizer.to_str().encode())
    template = tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())
    return {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}


def _sample(engine: Engine) -> dict[str, str] | None:
    try:
        (completion,) = engine.generate([SAMPLE_PROMPT], max_new_tokens=SAMPLE_TOKENS)
    except (RequestError, BundleError):  # no tokenizer, too short a context, or NaN, which the gate explains
        return None
    return {"prompt": SAMPLE_PROMPT, "text": completion.text}
