"""`build`: from MODEL to a published bundle. Imports nothing heavy unless there is work to do."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict, Unpack

from moeforge.engines.targets import Target, find_targets
from moeforge.gates.criteria import read_criteria
from moeforge.gates.overlap import fingerprints, refuse_seen
from moeforge.gates.report import Report
from moeforge.pipeline.calibration_text import digest, read_calibration_text
from moeforge.pipeline.commission import Commission
from moeforge.pipeline.errors import GateError, PipelineError
from moeforge.pipeline.source import Source, find_source, weights_hash
from moeforge.pipeline.threads import expect_threads, limited_threads
from moeforge.pipeline.workspace import workspace_for
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.compatibility import installed
from moeforge.runtime.errors import BundleError
from moeforge.runtime.manifest import Recipe, read_manifest
from moeforge.runtime.progress import Progress, no_progress

MAX_CONTEXT = 1 << 20
MAX_BATCH = 1024


class Options(TypedDict, total=False):
    output: str | os.PathLike[str] | None
    precision: str | None  # default: the target's own
    max_context: int  # default 4096
    max_batch: int  # default 16
    calibration_text: str | os.PathLike[str] | None  # for int4; by default the model writes its own
    experts: str  # "standard", the default, or "plugin"
    budget: str | os.PathLike[str] | None
    text: str | os.PathLike[str] | None  # for the gate; default: the built-in probe
    baseline: str | os.PathLike[str] | None  # an earlier report.json
    report: str | os.PathLike[str] | None  # a folder for the gate's reports
    on_report: Callable[[Report], object] | None
    threads: int | None  # default: one for each core
    progress: Progress


def build(model: str | os.PathLike[str], *, target: str = "auto", **options: Unpack[Options]) -> Path:
    """Returns the bundle's folder: `output`, or bundles/MODEL-TARGET-PRECISION.

    Raises GateError, and publishes nothing, if the gate fails. A bundle that is up to date is not built again,
    and is gated again only for a `text`, `baseline` or `report`.
    """
    if "," in target:
        raise PipelineError(f'`build` makes one bundle. Give "{target}" to `build_all`.')
    return build_all(model, target=target, **options)[0]


def build_all(
    model: str | os.PathLike[str],
    *,
    target: str,
    output: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    max_context: int = 4096,
    max_batch: int = 16,
    calibration_text: str | os.PathLike[str] | None = None,
    experts: str = "standard",
    budget: str | os.PathLike[str] | None = None,
    text: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    on_report: Callable[[Report], object] | None = None,
    threads: int | None = None,
    progress: Progress = no_progress,
) -> list[Path]:
    """A bundle for each target in a list with commas, from one trace.

    For a list, `output` and `report` each hold a folder for every bundle.
    """
    texts = read_calibration_text(Path(calibration_text)) if calibration_text else None
    recipes = {
        chosen: Recipe(
            chosen.name, chosen.precision(precision), max_context, max_batch, _versions(chosen), experts, digest(texts)
        )
        for chosen in find_targets(target, experts)
    }
    if texts and precision != "int4":
        raise PipelineError("--calibration-text is for --precision int4 only. Add that, or leave the text out.")
    if not 2 <= max_context <= MAX_CONTEXT:
        raise PipelineError(f"--max-context must be from 2 to {MAX_CONTEXT}, not {max_context}.")
    if not 1 <= max_batch <= MAX_BATCH:
        raise PipelineError(f"--max-batch must be from 1 to {MAX_BATCH}, not {max_batch}.")
    expect_threads(threads)
    files = {"--calibration-text": calibration_text, "--budget": budget, "--text": text}
    files_given = {option: str(Path(file).absolute()) for option, file in files.items() if file}
    criteria = {each: read_criteria(recipe.precision, budget, text, baseline) for each, recipe in recipes.items()}
    for each in criteria.values():  # before the work, and not only at the gate
        refuse_seen(each.texts or (), set(fingerprints(texts or ())))
    source = find_source(model)
    folders = {
        chosen: Path(output)
        if output and "," not in target
        else Path(output or "bundles", f"{source.name}-{recipe.target}-{recipe.precision}")
        for chosen, recipe in recipes.items()
    }
    reports = {
        chosen: Path(report, folder.name if "," in target else "") for chosen, folder in folders.items() if report
    }
    for folder in reports.values():
        if any(folder.resolve().is_relative_to(bundle.resolve()) for bundle in folders.values()):
            raise PipelineError(
                f"--report {folder} lies inside the bundle, which a build replaces. Name another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)

    with contextlib.ExitStack() as stack:
        # Locked in one order, so that two runs never wait for each other.
        workspaces = {folder: stack.enter_context(workspace_for(folder)) for folder in sorted(folders.values())}
        stale = []
        for chosen, folder in folders.items():
            commission = Commission(
                chosen,
                recipes[chosen],
                criteria[chosen],
                workspaces[folder],
                files_given,
                reports.get(chosen),
                on_report,
            )
            if not _is_up_to_date(folder, source, commission, progress):
                stale.append(commission)
            elif text or baseline or report:
                with limited_threads(threads):
                    _gate_again(source, commission, progress)
        if stale:
            with limited_threads(threads):
                from moeforge.pipeline.assembling import assemble

                assemble(source, stale, texts, progress)
    return list(folders.values())


def _versions(target: Target) -> dict[str, str]:
    """Of what shapes a bundle's files."""
    return {name: installed(name) for name in ("moeforge", *target.libraries)}


def _gate_again(source: Source, commission: Commission, progress: Progress) -> None:
    from moeforge.pipeline.gating import gate_bundle

    report = gate_bundle(open_bundle(commission.workspace.output), source, commission.criteria, progress, building=True)
    commission.deliver(report)
    if not report.passed:
        raise GateError(report, None)


def _is_up_to_date(folder: Path, source: Source, commission: Commission, progress: Progress) -> bool:
    recipe, budget = commission.recipe, commission.criteria.budget
    try:
        manifest = read_manifest(folder)
        origin = manifest.origin
        if (manifest.recipe, origin.model, manifest.gate["budget"]) != (recipe, source.model, asdict(budget)):
            return False
        open_bundle(folder)  # a damaged bundle is built again
    except BundleError:
        return False
    # Files that were only copied or touched have another revision, but the same content.
    return origin.revision == source.revision or (
        source.folder is not None and origin.weights_hash == weights_hash(source, progress)
    )
