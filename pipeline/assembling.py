"""Fills staging folders with bundles' files, gates them and publishes."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from moeforge.engines.builders import compile_for_target, lower_for_target, lowering_key
from moeforge.engines.equalize import equalize
from moeforge.engines.job import Job
from moeforge.engines.targets import EXPERT_BITS
from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.equalization import EQUALIZATION, Equalization
from moeforge.gates.overlap import FINGERPRINTS, fingerprints
from moeforge.gates.passages import choose_passages
from moeforge.gates.report import Report
from moeforge.gates.report_files import write_reports
from moeforge.gates.texts import Text
from moeforge.pipeline.calibrating import calibrate
from moeforge.pipeline.commission import Commission
from moeforge.pipeline.errors import GateError
from moeforge.pipeline.gating import gate_engine, load_for_gate, runs_here
from moeforge.pipeline.opening import architecture_of
from moeforge.pipeline.resources import expect_room
from moeforge.pipeline.source import Source
from moeforge.pipeline.traced import Traced, describe, file_hashes, trace_source
from moeforge.pipeline.workspace import foreign_files
from moeforge.runtime import BundleError, Engine, RequestError
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.manifest import MANIFEST, Plan
from moeforge.runtime.progress import Progress
from moeforge.runtime.self_check import EXPECTED, record_expected

SAMPLE_PROMPT = "The three primary colours are"
SAMPLE_TOKENS = 24


@dataclass(frozen=True)
class Lowered:
    """Graphs and weights, which targets with the same lowering share."""

    folder: Path
    plan: Plan
    files: dict[str, str]  # name -> hash
    rehearsal: Report | None = None  # of their gate, once they have passed on the CPU


def assemble(
    source: Source, commissions: Sequence[Commission], texts: Sequence[Text] | None, progress: Progress
) -> None:
    """Publishes each bundle as soon as it has passed. `texts` are for calibration."""
    expect_room(source, architecture_of(source).spec, commissions)
    first = commissions[0]
    traced = evened = trace_source(source, first.recipe.max_context, first.workspace.scratch, progress)
    equalization: Equalization = {}
    if any(each.recipe.precision in EXPERT_BITS for each in commissions):
        evened = replace(traced, model=traced.model.clone())
        equalization = equalize(evened.model, traced.checkpoint.architecture.spec, progress("Evening out columns"))
    if first.recipe.precision == "int4":  # no target's default, so it is every commission's
        calibrate(evened, equalization, first.recipe, texts, first.workspace.scratch, progress)

    lowerings: dict[object, Lowered] = {}
    for commission in commissions:
        recipe, folder = commission.recipe, commission.workspace.staging
        job = Job(
            folder, commission.target, recipe.precision, traced.dimensions, recipe.max_batch, progress, recipe.experts
        )
        if lowered := lowerings.get(lowering_key(job)):
            _share(lowered.files, lowered.folder, folder)
        else:
            quantized = recipe.precision in EXPERT_BITS
            if quantized and equalization:
                (folder / EQUALIZATION).write_text(json.dumps(equalization), "utf-8")
            if texts:
                (folder / FINGERPRINTS).write_text(json.dumps(fingerprints(texts)), "utf-8")
            model = (evened if quantized else traced).model.clone()
            lowered = Lowered(folder, lower_for_target(model, job), file_hashes(folder, {}))
        lowerings[lowering_key(job)] = _finish(traced, lowered, commission, job)


def _finish(traced: Traced, lowered: Lowered, commission: Commission, job: Job) -> Lowered:
    """Compiles, gates and publishes. Returns `lowered` as the next target can use it."""
    checkpoint, folder = traced.checkpoint, job.folder
    manifest = describe(traced, commission.recipe, compile_for_target(lowered.plan, job), folder, lowered.files)

    # Until the gate has passed there is no manifest on disk, so nothing else can load these files.
    bundle, workspace = Bundle(folder, manifest), commission.workspace
    if lowered.rehearsal and not runs_here(bundle, building=True):  # it ran these very graphs and weights
        report, sample = replace(lowered.rehearsal, target=commission.recipe.target), None
        _share([EXPECTED], lowered.folder, folder)
    else:
        report, sample = _gate(bundle, checkpoint, commission, job.progress)
    commission.deliver(report)

    failed = workspace.output.with_name(f"{workspace.output.name}.failed")
    if not report.passed:
        write_reports(report, folder, announce=commission.report_folder is None)
        workspace.publish(failed)
        raise GateError(report, failed)
    given = {"budget": asdict(commission.criteria.budget), "files_given": commission.files_given, "sample": sample}
    manifest = replace(manifest, files=file_hashes(folder, manifest.files), gate=report.headline() | given)
    (folder / MANIFEST).write_text(manifest.as_json(), "utf-8")
    workspace.publish()
    if failed.is_dir() and not foreign_files(failed):
        shutil.rmtree(failed)
    return replace(lowered, folder=workspace.output, rehearsal=None if report.engine_ran else report)


def _gate(
    bundle: Bundle, checkpoint: Checkpoint, commission: Commission, progress: Progress
) -> tuple[Report, dict[str, str] | None]:
    """Also returns a sample of what the engine writes."""
    engine, engine_runs = load_for_gate(bundle, progress, building=True)
    sample = _sample(engine) if engine_runs else None
    if bundle.manifest.plan.gpu:
        progress("Recording outputs for the check at first load")
        passages = choose_passages(engine, checkpoint.architecture.spec, texts=None, brief=True)
        record_expected(engine, passages[0].tokens, bundle.folder)
    source_hash, scratch = bundle.manifest.origin.weights_hash, commission.workspace.root
    return gate_engine(engine, engine_runs, checkpoint, source_hash, commission.criteria, progress, scratch), sample


def _share(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        try:
            (destination / name).hardlink_to(source / name)
        except OSError:  # a file system with no hard links
            shutil.copyfile(source / name, destination / name)


def _sample(engine: Engine) -> dict[str, str] | None:
    try:
        (completion,) = engine.generate([SAMPLE_PROMPT], max_new_tokens=SAMPLE_TOKENS)
    except (RequestError, BundleError):  # no tokenizer, too short a context, or NaN, which the gate explains
        return None
    return {"prompt": SAMPLE_PROMPT, "text": completion.text}
