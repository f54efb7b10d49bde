"""Traces the decoder to ONNX on fake tensors, then attaches lazy weights and the custom ops' bodies."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch._subclasses import FakeTensorMode

from moeforge.export.checkpoint import Checkpoint
from moeforge.export.decoder import Decoder
from moeforge.export.probes import probe_directions
from moeforge.export.rope import rope_tables
from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.export.unroll import unroll
from moeforge.export.weights import find_weights

OPSET = 24


def trace(checkpoint: Checkpoint, context: int) -> ir.Model:
    """The model for up to `context` positions. Its weights are `LazyWeight`s, read when it is saved."""
    spec = checkpoint.architecture.spec
    with torch.device("meta"):
        shapes = {name: tuple(parameter.shape) for name, parameter in Decoder(spec, context).named_parameters()}
    weights = find_weights(checkpoint, shapes)

    kinds = tuple(dict.fromkeys(spec.layers))
    model = _export(replace(spec, layers=kinds), context)
    unroll(model, list(map(kinds.index, spec.layers)), [isinstance(kind.mlp, SparseSpec) for kind in kinds])
    cos, sin = rope_tables(spec.rope, context)
    tables = {"cos": cos.numpy(), "sin": sin.numpy(), "probe_directions": probe_directions(spec.hidden)}
    for name, tensor in (weights | {name: ir.tensor(table) for name, table in tables.items()}).items():
        model.graph.initializers[name].const_value = tensor
    define_ops(model, resources.files("moeforge.export").joinpath("ops.onnxtxt").read_text("utf-8"))
    passes.ClearMetadataAndDocStringPass()(model)  # the stack traces there hold local paths
    model.producer_name, model.producer_version = "moeforge", None
    return model


def define_ops(model: ir.Model, text: str) -> None:
    """Gives custom ops the function bodies in `text`, in place of any that they had."""
    model.functions.update(ir.from_onnx_text(text).functions)
    passes.RemoveUnusedFunctionsPass()(model)


def _example_inputs(spec: DecoderSpec) -> tuple[object, ...]:
    # torch.export fixes a size of 0 or 1, and assumes that equal sizes stay equal.
    rows, tokens, wanted, capacity = 2, 5, 3, 7
    cache = (rows, spec.kv_heads, capacity, spec.head_size)
    integers = (torch.zeros(shape, dtype=torch.int64) for shape in ((rows, tokens), (rows,), (wanted,)))
    return *integers, [(torch.empty(cache), torch.empty(cache)) for _ in spec.layers]


def _export(spec: DecoderSpec, context: int) -> ir.Model:
    with FakeTensorMode():
        decoder = Decoder(spec, context).eval().requires_grad_(False)
        example = _example_inputs(spec)
    rows, tokens, wanted, capacity = map(torch.export.Dim, ("rows", "tokens", "wanted", "capacity"))
    layers = range(len(decoder.layers))
    caches = [f"{kind}_cache.{layer}" for layer in layers for kind in ("key", "value")]
    routing = ["router_logits"] if decoder.spec.sparse_layers else []
    with _quiet_exporter():
        program = torch.onnx.export(
            decoder,
            example,
            input_names=["input_ids", "past_lengths", "logit_positions", *caches],
            output_names=["logits", *(f"updated_{cache}" for cache in caches), "probes", *routing],
            dynamic_shapes=(
                {0: rows, 1: tokens},
                {0: rows},
                {0: wanted},
                [({0: rows, 2: capacity},) * 2 for _ in layers],
            ),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # Tidies the shape arithmetic. The weights have no values yet, so none is folded into a copy.
        for initializer in program.model.graph.initializers.values():
            initializer.const_value = None
        fold_constants(program.model)
        passes.RemoveUnusedNodesPass()(program.model)
    return program.model


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns about torchvision, its own deprecations and shared axis names."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
