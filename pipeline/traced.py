"""A traced source, and the manifest and tokenizer files that every bundle made from it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from transformers import TokenizersBackend

from moeforge.export.checkpoint import Checkpoint
from moeforge.export.errors import CheckpointError
from moeforge.export.probes import PROBES
from moeforge.export.spec import DecoderSpec
from moeforge.export.tokenizer import default_template, end_tokens, load_tokenizer
from moeforge.export.trace import trace
from moeforge.pipeline.opening import open_source
from moeforge.pipeline.source import Source, weights_hash
from moeforge.runtime.bundle import hash_file
from moeforge.runtime.chat_template import ChatTemplate
from moeforge.runtime.errors import RequestError
from moeforge.runtime.manifest import Dimensions, Manifest, Origin, Plan, Recipe
from moeforge.runtime.progress import Progress
from moeforge.runtime.tokenizer import CHAT_TEMPLATE, TOKENIZER


@dataclass(frozen=True)
class Traced:
    """What all the bundles of one build start from."""

    checkpoint: Checkpoint
    tokenizer: TokenizersBackend | None
    origin: Origin
    dimensions: Dimensions
    model: ir.Model


def trace_source(source: Source, max_context: int, scratch: Path, progress: Progress) -> Traced:
    checkpoint = open_source(source, scratch, progress)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.architecture.config)
    if tokenizer is not None:
        _expect_valid_template(tokenizer, source)
    origin = Origin(source.model, source.revision, weights_hash(source, progress))
    dimensions = dimensions_of(checkpoint.architecture.spec, max_context)
    progress("Tracing")
    return Traced(checkpoint, tokenizer, origin, dimensions, trace(checkpoint, dimensions.context))


def describe(traced: Traced, recipe: Recipe, plan: Plan, folder: Path, hashes: Mapping[str, str]) -> Manifest:
    """Adds the tokenizer to the folder, and describes it all but the gate."""
    checkpoint, tokenizer = traced.checkpoint, traced.tokenizer
    config = checkpoint.architecture.config
    return Manifest(
        model_type=config.model_type,
        origin=traced.origin,
        recipe=recipe,
        dimensions=traced.dimensions,
        plan=plan,
        end_tokens=end_tokens(checkpoint.folder, config, tokenizer),
        special_tokens=_write_tokenizer(tokenizer, folder) if tokenizer is not None else {},
        files=file_hashes(folder, hashes),
        gate={},
    )


def file_hashes(folder: Path, known: Mapping[str, str]) -> dict[str, str]:
    return {file.name: known.get(file.name) or hash_file(file) for file in sorted(folder.iterdir())}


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


def _expect_valid_template(tokenizer: TokenizersBackend, source: Source) -> None:
    """Now, since the gate would say so only after the whole build."""
    try:
        ChatTemplate(default_template(tokenizer) or "", {})
    except RequestError as error:
        raise CheckpointError(
            f"{source.model}: {str(error).rstrip('.')}. Repair the template, or remove it."
        ) from error


def _write_tokenizer(tokenizer: TokenizersBackend, folder: Path) -> dict[str, str]:
    """Writes the tokenizer and its chat template, and returns its special tokens by role."""
    (folder / TOKENIZER).write_bytes(tokenizer.backend_tokenizer.to_str().encode())
    if template := default_template(tokenizer):
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())
    return {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
