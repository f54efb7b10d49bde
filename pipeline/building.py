"""`build`: from MODEL to a published bundle. Imports nothing heavy unless there is work to do."""

import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from moeforge.engines.targets import Target, find_target
from moeforge.gates.budget import Budget, read_budget
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.source import Source, find_source, weights_hash
from moeforge.pipeline.workspace import workspace_for
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.errors import BundleError
from moeforge.runtime.manifest import Recipe, read_manifest
from moeforge.runtime.progress import Progress, no_progress

MAX_CONTEXT = 1 << 20
MAX_BATCH = 1024


def build(
    model: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    target: str = "auto",
    precision: str | None = None,
    max_context: int = 4096,
    max_batch: int = 16,
    budget: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Returns the bundle's folder: `output`, or bundles/MODEL-TARGET-PRECISION.

    Does nothing if that bundle is up to date. Raises GateError, and publishes nothing, if the gate fails.
    """
    chosen = find_target(target)
    recipe = Recipe(chosen.name, chosen.precision(precision), max_context, max_batch, _versions(chosen))
    if not 2 <= max_context <= MAX_CONTEXT:
        raise PipelineError(f"--max-context must be from 2 to {MAX_CONTEXT}, not {max_context}.")
    if not 1 <= max_batch <= MAX_BATCH:
        raise PipelineError(f"--max-batch must be from 1 to {MAX_BATCH}, not {max_batch}.")
    allowed = read_budget(Path(budget) if budget else None, recipe.precision)
    source = find_source(model)
    folder = Path(output or Path("bundles", f"{source.name}-{recipe.target}-{recipe.precision}"))

    with workspace_for(folder) as workspace:
        if not _is_up_to_date(folder, source, recipe, allowed, progress):
            from moeforge.pipeline.assembling import assemble

            assemble(source, chosen, recipe, allowed, workspace, progress)
    return folder


def _versions(target: Target) -> dict[str, str]:
    """Of what shapes a bundle's files."""
    return {name: version(name) for name in ("moeforge", *target.libraries)}


def _is_up_to_date(folder: Path, source: Source, recipe: Recipe, budget: Budget, progress: Progress) -> bool:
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
