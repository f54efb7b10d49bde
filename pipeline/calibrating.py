"""Gives a traced model's experts their values at int4, from the cache or by running the source on text."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors.torch import load_file, save

from moeforge.engines.calibration import MATRICES, Traffic, round_experts, rounded_weight, sensitive_layers
from moeforge.engines.graph_edits import SENSITIVE, Calibrated, inputs, lazy_weight, nodes
from moeforge.engines.quantize import block_size
from moeforge.gates.correctness import sparse_layer_numbers
from moeforge.gates.equalization import Equalization, rescale
from moeforge.gates.reference import Reference
from moeforge.gates.rounded_weights import Parameters
from moeforge.gates.texts import Text
from moeforge.pipeline.calibration_passages import LONGEST, calibration_passages
from moeforge.pipeline.traced import Traced
from moeforge.runtime.caches import cache_folder
from moeforge.runtime.compatibility import installed
from moeforge.runtime.manifest import Recipe
from moeforge.runtime.progress import Advance, Progress

CACHED_EXPERTS = "int4"  # in the cache folder
SENSITIVE_LAYERS = "sensitive.json"


def calibrate(
    traced: Traced,
    equalization: Equalization,
    recipe: Recipe,
    texts: Sequence[Text] | None,
    scratch: Path,
    progress: Progress,
) -> None:
    """`equalization` has been applied to the traced model already."""
    spec = traced.checkpoint.architecture.spec
    block = block_size(spec.hidden, *(mlp.width for mlp in spec.sparse_layers))
    if block is None or not spec.sparse_layers:
        return
    longest = min(traced.dimensions.context, LONGEST)
    key = [traced.origin.weights_hash, recipe.calibration, longest, installed("moeforge"), *equalization.items()]
    folder = _folder(key, scratch)
    files = {layer: folder / f"layer-{layer}.safetensors" for layer in sparse_layer_numbers(spec)}
    with FileLock(folder / "lock"):
        if not all(file.exists() for file in (*files.values(), folder / SENSITIVE_LAYERS)):
            reference = Reference(traced.checkpoint, calibration_passages(traced, recipe, texts, scratch, progress))
            even_out = partial(rescale, equalization=equalization, head_size=spec.head_size)
            sensitive = _round_layers(reference, even_out, files, block, progress("Rounding the experts"))
            _write(folder / SENSITIVE_LAYERS, json.dumps(sensitive).encode())

    sensitive = json.loads((folder / SENSITIVE_LAYERS).read_bytes())
    for (layer, file), node in zip(files.items(), nodes(traced.model, "Experts"), strict=True):
        if layer in sensitive:
            node.metadata_props[SENSITIVE] = "yes"
            continue
        tensors = load_file(file)  # mapped, not read
        for name, matrix in zip(MATRICES, inputs(node)[3:], strict=True):
            rounded = rounded_weight(tensors[f"{name}.codes"], tensors[f"{name}.scales"])
            matrix.const_value = Calibrated(lazy_weight(matrix), rounded)


def _folder(key: object, scratch: Path) -> Path:
    folder = cache_folder() / CACHED_EXPERTS / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else scratch


@torch.no_grad()
def _round_layers(
    reference: Reference,
    even_out: Callable[[Parameters], None],
    files: Mapping[int, Path],
    block: int,
    advance: Advance,
) -> list[int]:
    """Writes those of the files that an earlier run has not. Returns the layers that should keep 8 bits."""
    residual = reference.embed()
    routed: list[torch.Tensor] = []
    changes = {}
    for number, (layer, run) in enumerate(reference.layers()):
        even_out(layer.named_parameters(f"layers.{number}"))
        experts = next((module for name, module in layer.named_modules() if name.endswith(".experts")), None)
        if experts:
            experts.register_forward_pre_hook(lambda _, given: routed.extend(given))
        before, (residual, _) = residual, run(residual)
        if experts:
            changes[number] = (residual - before).norm(dim=1)
            (tokens, chosen, shares), routed[:] = routed, []
            if not files[number].exists():
                gate_up, down = map(experts.get_parameter, MATRICES)
                traffic = Traffic(tokens, chosen, shares, residual)
                _write(files[number], save(round_experts(gate_up, down, traffic, block)))
            advance(len(changes), len(files))
    return sensitive_layers(changes, residual.norm(dim=1))


def _write(file: Path, content: bytes) -> None:
    """Whole or not at all. The draft's name is fixed, so the next run clears what a killed one left."""
    with file.with_name("draft").open("wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
    file.with_name("draft").replace(file)
