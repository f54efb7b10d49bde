"""`inspect`: what a bundle holds, or what a model would need."""

import json
from pathlib import Path
from typing import Any

from moeforge.engines.targets import TARGETS
from moeforge.pipeline.source import find_source
from moeforge.runtime.bundle import open_bundle

CONTEXT = 4096


def describe_bundle(folder: Path) -> dict[str, Any]:
    bundle = open_bundle(folder)
    return {"bundle": str(folder), "bytes": bundle.size, **json.loads(bundle.manifest.as_json())}


def describe_model(model: str) -> dict[str, Any]:
    """Reads only the config. An unsupported model raises, with the reason."""
    source = find_source(model)

    from moeforge.engines import footprint
    from moeforge.pipeline.opening import architecture_of

    architecture = architecture_of(source)
    spec = architecture.spec
    census = footprint.take_census(spec)
    context = min(CONTEXT, spec.max_positions)
    kinds = {
        (target.backend == "cpu", precision): target for target in TARGETS.values() for precision in target.precisions
    }
    return {
        "model": source.model,
        "model_type": architecture.config.model_type,
        "supported": True,
        "layers": len(spec.layers),
        "experts": max((mlp.experts for mlp in spec.sparse_layers), default=0),
        "top_k": max((mlp.top_k for mlp in spec.sparse_layers), default=0),
        "max_context": spec.max_positions,
        "total_parameters": census.total,
        "active_parameters": census.active,
        "context": context,
        "needs": [
            {
                "device": "cpu" if on_cpu else "gpu",
                "precision": precision,
                "disk_bytes": footprint.weight_bytes(census, precision, target.backend),
                "build_ram_bytes": footprint.building_bytes(census, precision, target.backend),
                "run_bytes": footprint.running_bytes(census, precision, target.backend, context),
            }
            for (on_cpu, precision), target in kinds.items()
        ],
    }
