"""Does a converted checkpoint compute what its Mistral-native files do?

transformers runs the converted model on random tokens. Each attention and each MLP is then computed again from the
native files, on the same input. So rounding does not build up over the layers, and a fault is named by its place.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.mapped_model import mapped_model
from moeforge.gates.native_model import NativeModel
from moeforge.gates.report import Check
from moeforge.gates.source_tokenizer import TRICKY_TEXTS, source_encoder
from moeforge.runtime.progress import Advance

TOKENS = 64
LAST_POSITION = 4095  # the second half of the tokens spreads out to here, where slow rope frequencies show
EMBEDDING_ROWS = 1024  # compared at a time
LIMIT = 1e-3  # on a token's largest error, relative to its largest value
ROUTER_TIE = 1e-4  # relative to the largest router logit; rounding may order closer experts either way

Comparison = tuple[str, float]  # a part of the model, and its error


def check_conversion(native: NativeModel, converted: Checkpoint, advance: Advance) -> Check:
    windows = [layer.window for layer in converted.architecture.spec.layers]
    # A real window is longer than the tokens, so the forward pass cannot show it.
    if windows != (expected := [native.window(layer) for layer in range(native.layers)]):
        return Check("conversion", False, f"The layers' sliding windows are {windows}, not {expected}.")
    comparisons = _compare(native, mapped_model(converted), advance)
    for part, error in comparisons:
        if not error <= LIMIT:  # NaN fails too
            return Check("conversion", False, f"The converted {part} is off by {error:.2g} (limit {LIMIT:g}).")
    worst = max(error for _, error in comparisons)
    return Check("conversion", True, f"Each part is within {worst:.2g} of the native files (limit {LIMIT:g}).")


def check_converted_tokenizer(native: Path, converted: Path) -> Check:
    expected, encode = source_encoder(native), source_encoder(converted)
    for text in TRICKY_TEXTS:
        if encode(text) != expected(text):
            return Check(
                "tokenizer", False, f"The converted tokenizer gives other ids than {native.name} for {text!a}."
            )
    return Check("tokenizer", True, f"The ids of all {len(TRICKY_TEXTS)} texts are those of {native.name}.")


@torch.inference_mode()
def _compare(native: NativeModel, model: Any, advance: Advance) -> list[Comparison]:
    """In the order of the forward pass."""
    tokens = torch.randint(native.vocabulary, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(TOKENS // 2), torch.linspace(TOKENS // 2, LAST_POSITION, TOKENS // 2).long()])
    comparisons = [
        ("embedding", _error(model.model.embed_tokens(rows), native.embed(rows)))
        for rows in torch.arange(native.vocabulary).split(EMBEDDING_ROWS)
    ]
    residual: dict[str, Tensor] = {}  # "now" is the input of the latest norm, [N, D]

    def note(_: object, inputs: tuple[Tensor]) -> None:
        residual["now"] = inputs[0][0]

    def after_attention(layer: int, _: object, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        expected = native.attention(layer, residual["now"], positions)
        comparisons.append((f"attention of layer {layer}", _error(outputs[0][0], expected)))

    def after_mlp(layer: int, mlp: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        comparisons.extend(_compare_mlp(native, layer, residual["now"], mlp, inputs[0][0], output[0]))
        advance(layer + 1, native.layers)

    for number, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_pre_hook(note)
        layer.self_attn.register_forward_hook(partial(after_attention, number))
        layer.post_attention_layernorm.register_forward_pre_hook(note)
        layer.mlp.register_forward_hook(partial(after_mlp, number))
    model.model.norm.register_forward_pre_hook(note)
    # Without a mask, transformers would take each gap in the positions for the start of another sequence.
    logits = model(tokens, torch.ones_like(tokens), position_ids=positions[None], use_cache=False).logits[0]
    return [*comparisons, ("output head", _error(logits, native.logits(residual["now"])))]


def _compare_mlp(
    native: NativeModel, layer: int, residual: Tensor, mlp: Any, normed: Tensor, output: Tensor
) -> Iterator[Comparison]:
    expected = native.feed_forward(layer, residual)
    if not native.experts:
        yield f"MLP of layer {layer}", _error(output, expected)
        return
    scores, ranked = native.router_logits(layer, residual).sort(descending=True)
    decided = torch.ones(len(residual), dtype=torch.bool)
    if native.top_k < native.experts:
        decided = scores[:, native.top_k - 1] - scores[:, native.top_k] > ROUTER_TIE * scores.abs().amax(-1)
    if decided.any():
        yield f"mixture of experts of layer {layer}", _error(output[decided], expected[decided])
    for expert in sorted(set(range(native.experts)) - set(ranked[decided, : native.top_k].flatten().tolist())):
        alone = mlp.experts(normed, torch.full((len(normed), 1), expert), torch.ones(len(normed), 1))
        yield f"expert {expert} of layer {layer}", _error(alone, native.expert(layer, expert, normed))


def _error(actual: Tensor, expected: Tensor) -> float:
    """Both are [N, width]."""
    if actual.shape != expected.shape:
        return float("inf")
    scale = expected.abs().amax(-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float(((actual - expected).abs().amax(-1) / scale).max())
