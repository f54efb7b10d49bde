"""Fills a staging folder with a bundle's files, gates them and publishes."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

from transformers import TokenizersBackend

from moeforge.engines.builders import build_engine
from moeforge.engines.job import Job
from moeforge.engines.targets import Target
from moeforge.export.probes import PROBES
from moeforge.export.spec import DecoderSpec
from moeforge.export.tokenizer import end_tokens, load_tokenizer
from moeforge.export.trace import trace
from moeforge.gates.budget import Budget
from moeforge.gates.gate import Criteria
from moeforge.gates.report_files import write_reports
from moeforge.pipeline.errors import GateError
from moeforge.pipeline.gating import gate_engine, load_for_gate
from moeforge.pipeline.opening import architecture_of, open_source
from moeforge.pipeline.resources import expect_room
from moeforge.pipeline.source import Source, weights_hash
from moeforge.pipeline.workspace import Workspace, foreign_files
from moeforge.runtime import Engine, RequestError
from moeforge.runtime.bundle import Bundle, hash_file
from moeforge.runtime.manifest import MANIFEST, Dimensions, Manifest, Origin, Recipe
from moeforge.runtime.progress import Progress
from moeforge.runtime.tokenizer import CHAT_TEMPLATE, TOKENIZER

SAMPLE_PROMPT = "The three primary colours are"
SAMPLE_TOKENS = 24


def assemble(
    source: Source, target: Target, recipe: Recipe, budget: Budget, workspace: Workspace, progress: Progress
) -> None:
    failed = workspace.output.with_name(f"{workspace.output.name}.failed")
    expect_room(source, architecture_of(source).spec, target, recipe, workspace.output.parent)
    checkpoint = open_source(source, workspace.scratch, progress)
    config, spec = checkpoint.architecture.config, checkpoint.architecture.spec
    tokenizer = load_tokenizer(checkpoint.folder, config)
    origin = Origin(source.model, source.revision, weights_hash(source, progress))

    folder = workspace.staging
    dimensions = _dimensions(spec, recipe.max_context)
    progress("Tracing")
    model = trace(checkpoint, dimensions.context)
    plan = build_engine(model, Job(folder, target, recipe.precision, dimensions, recipe.max_batch, progress))
    manifest = Manifest(
        model_type=config.model_type,
        origin=origin,
        recipe=recipe,
        dimensions=dimensions,
        plan=plan,
        end_tokens=end_tokens(checkpoint.folder, config, tokenizer),
        special_tokens=_write_tokenizer(tokenizer, folder) if tokenizer is not None else {},
        files={file.name: hash_file(file) for file in sorted(folder.iterdir())},
        gate={},
    )

    # Until the gate has passed there is no manifest on disk, so nothing else can load these files.
    engine, engine_runs = load_for_gate(Bundle(folder, manifest), progress)
    report = gate_engine(engine, engine_runs, checkpoint, origin.weights_hash, Criteria(budget), progress)
    if not report.passed:
        write_reports(report, folder)
        workspace.publish(failed)
        raise GateError(report, failed)

    gate = report.headline() | {"budget": asdict(budget), "sample": _sample(engine) if engine_runs else None}
    (folder / MANIFEST).write_text(replace(manifest, gate=gate).as_json(), "utf-8")
    workspace.publish()
    if failed.is_dir() and not foreign_files(failed):
        shutil.rmtree(failed)


def _dimensions(spec: DecoderSpec, max_context: int) -> Dimensions:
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
    except RequestError:  # no tokenizer, or a context too short for the prompt
        return None
    return {"prompt": SAMPLE_PROMPT, "text": completion.text}
