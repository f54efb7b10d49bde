"""Refuses a build that cannot fit, before it downloads or writes anything large."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from moeforge.engines.footprint import building_bytes, chunk_of, take_census, weight_bytes
from moeforge.export.spec import DecoderSpec
from moeforge.gates.gate import GROUP_POSITIONS
from moeforge.pipeline.calibrating import CACHED_EXPERTS
from moeforge.pipeline.commission import Commission
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.source import Source
from moeforge.runtime.caches import cache_folder
from moeforge.runtime.host import free_memory


def expect_room(source: Source, spec: DecoderSpec, commissions: Sequence[Commission]) -> None:
    census = take_census(spec)
    sizes = {name: source.sizes.get(name, 0) for name in source.needed_files()}
    converted = sum(sizes.values()) if source.is_native else 0
    kinds = {(each.recipe.precision, each.target.backend) for each in commissions}  # each kind's weights are shared
    cached = weight_bytes(census, "int4") if commissions[0].recipe.precision == "int4" else 0  # by calibration
    logits = 4 * spec.vocabulary * (GROUP_POSITIONS + max(chunk_of(backend) for _, backend in kinds))  # the gate's
    writes = [
        (
            commissions[0].workspace.output.parent,
            sum(weight_bytes(census, *kind) for kind in kinds) + converted + logits,
        )
    ]
    if cached:
        writes.append((_nearest_folder(cache_folder() / CACHED_EXPERTS), cached))
    if source.folder is None:
        snapshot = source.fetch([])
        writes.append((snapshot, sum(size for name, size in sizes.items() if not (snapshot / name).exists())))
    for place, _ in writes:
        needed = sum(size for other, size in writes if other.stat().st_dev == place.stat().st_dev)
        if needed > (free := shutil.disk_usage(place).free):
            raise PipelineError(
                f"This build needs {decimal(needed)} of disk in {place}, which has {decimal(free)} free. "
                "Free some, or choose another --output or a smaller --precision."
            )

    needed = max(building_bytes(census, *kind) for kind in kinds)
    if needed > (free := free_memory(swap=True)):
        raise PipelineError(
            f"This build needs about {decimal(needed)} of memory, and {decimal(free)} is free. "
            "Close other programs, or choose a smaller --precision; `moeforge inspect MODEL` lists what each needs."
        )


def _nearest_folder(path: Path) -> Path:
    """The folder itself or, if it is yet to be made, the one on whose file system it will lie."""
    path = path.resolve()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())
