"""The `cuda` target's graph on the CPU kernels of the same operators. The CUDA kernels do not run."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.bundles import forced_logits, operators
from tests.engines.gpu_bundles import built, exact_model, rehearsed, with_weights_of
from tests.tiny_models import random_tokens, reference_logits


def assert_matches(bundle, model):
    token_lists = [random_tokens(40), random_tokens(33, seed=1)]
    for tokens, logits in zip(token_lists, forced_logits(rehearsed(bundle), token_lists, 26), strict=True):
        np.testing.assert_allclose(logits, reference_logits(model, tokens), atol=1e-3, rtol=0)


def kernels(bundle, op_type):
    """The nodes, with every type worked out."""
    model = ir.load(bundle.folder / "model.onnx")
    ir.passes.common.ShapeInferencePass(strict_mode=False)(model)
    return [node for node in model.graph if node.op_type == op_type]


@pytest.mark.parametrize("family", ["olmoe", "granitemoe", "qwen2_moe", "ministral"])
def test_the_fused_graph_matches_transformers(family, tmp_path):
    model = exact_model(family)
    bundle = built(model, tmp_path, "cuda")

    assert_matches(bundle, model)
    assert operators(bundle.folder / "model.onnx")["MoE"] == bundle.manifest.dimensions.sparse_layers
    (attention, _) = kernels(bundle, "GroupQueryAttention")
    assert {value.dtype.name for value in attention.inputs if value} == {"BFLOAT16", "INT32"}
    assert all(value.dtype.name == "BFLOAT16" for node in kernels(bundle, "MoE") for value in node.inputs if value)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.007), ("int4", 0.11)])
def test_quantised_experts_keep_unnormalised_routing_and_the_form_that_the_cuda_kernel_reads(precision, most, tmp_path):
    model = exact_model("olmoe", intermediate_size=64)
    bundle = built(model, tmp_path, "cuda", precision)

    assert most / 3 < with_weights_of(bundle, model) < most
    assert_matches(bundle, model)
    (experts, _) = kernels(bundle, "QMoE")
    assert [value and value.dtype.name for value in experts.inputs[:4]] == ["BFLOAT16", "BFLOAT16", "UINT8", "BFLOAT16"]
    assert not any(experts.inputs[7:])  # neither a third matrix nor router_weights
    assert experts.attributes["weights_prepacked"].as_int() == 0


@pytest.mark.parametrize(
    ("settings", "fused", "notes"),
    [
        ({"intermediate_size": 32}, 2, ["The weights stay at 16 bits"]),
        ({"intermediate_size": 20, "head_dim": 12}, 0, ["Attention is not fused", "Every expert runs, at 16 bits"]),
    ],
)
def test_shapes_that_the_cuda_kernels_refuse_take_another_route_and_the_build_says_so(settings, fused, notes, tmp_path):
    model = exact_model("mixtral", **settings)
    bundle = built(model, tmp_path, "cuda", "int4")

    assert_matches(bundle, model)
    used = operators(bundle.folder / "model.onnx")
    assert (used["QMoE"], used["MoE"], used["Loop"]) == (0, fused, 0)
    assert [note.split(":")[0] for note in bundle.manifest.plan.notes] == notes
