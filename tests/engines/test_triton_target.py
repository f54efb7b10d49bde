"""Whole models on our kernels: on the GPU if there is one, and else on Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

from moeforge.engines import triton_build
from moeforge.export.checkpoint import open_checkpoint
from moeforge.gates.budget import read_budget
from moeforge.gates.gate import Criteria
from moeforge.pipeline import gate, gating
from moeforge.runtime import BundleError, Engine, compatibility, triton_program
from moeforge.runtime.backend import Step
from moeforge.runtime.backends import load_backend
from moeforge.runtime.gpu import Gpu
from moeforge.runtime.progress import no_progress
from moeforge.triton_ops.launching import INTERPRETED
from tests.bundles import forced_logits, operators
from tests.engines.gpu_bundles import built, exact_model, with_experts_of, without_gpu
from tests.tiny_models import FAMILIES, kl, random_tokens, reference_logits
from tests.triton_ops.tensors import on_any_device

pytestmark = on_any_device

VERDICT = "graph checked, not yet run" if INTERPRETED else "passed"
CONTEXT, CHUNK = 32, 20
ONE_LAYER = {"num_hidden_layers": 1}  # the interpreter's time goes by layers, heads and experts
# Between them, every precision and every setting that the lowering has a branch for.
CASES = {
    "olmoe": ("bf16", {"clip_qkv": 1.5, "attention_bias": True, "num_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": ("fp16", ONE_LAYER | {"num_local_experts": 4}),
    "mixtral": ("int8", ONE_LAYER | {"num_local_experts": 4}),
    "qwen2_moe": ("fp16", {"mlp_only_layers": [0], "num_experts": 4, "num_key_value_heads": 1}),
    "qwen3_moe": ("int4", ONE_LAYER | {"num_experts": 4}),
    "mistral": ("fp16", ONE_LAYER | {"hidden_size": 16, "num_attention_heads": 2}),
    "ministral": ("bf16", {"num_key_value_heads": 1}),
    "llama": ("fp16", ONE_LAYER),
}


def build_case(family, folder):
    precision, settings = CASES[family]
    model = exact_model(family, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_build, "CHUNK", CHUNK)
        return model, built(model, folder, "triton", precision, max_context=CONTEXT)


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return build_case("olmoe", tmp_path_factory.mktemp("triton"))


def assert_like(logits, expected):
    """The interpreter runs a bf16 bundle in float32. A GPU's rounding tips a tiny model's routers here and there."""
    if INTERPRETED:
        np.testing.assert_allclose(logits, expected, atol=1e-3)
    else:
        assert np.median(kl(expected, logits)) < 0.002


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_gate(family, olmoe, tmp_path):
    _, bundle = olmoe if family == "olmoe" else build_case(family, tmp_path)
    assert bundle.manifest.gate["verdict"] == VERDICT
    assert not bundle.manifest.plan.notes


def test_a_layer_is_seven_operators(olmoe):
    layer = {"AddNorm": 2, "RopeAndCache": 1, "CachedAttention": 1, "Project": 1, "TopKRoute": 1, "Experts": 1}
    ends = {"Gather": 1, "AddNorm": 1, "Select": 1, "Project": 1, "MatMul": 4, "Concat": 2}
    expected = {name: 2 * layer.get(name, 0) + ends.get(name, 0) for name in layer | ends}
    assert operators(olmoe[1].folder / "model.onnx") == expected


def test_a_replayed_step_follows_new_tokens_and_lengths_and_a_moved_row(olmoe):
    model, bundle = olmoe
    backend, tokens = load_backend(bundle, 2, None), random_tokens(6)
    if INTERPRETED:  # like a CUDA graph, this keeps all that the host decided at the first step
        first = {}
        backend._graphs = SimpleNamespace(replay=lambda key, enqueue: first.setdefault(key, enqueue)())

    def step(row, start, stop):
        return backend.run(Step(row, np.array([tokens[start:stop]]), np.array([start]), detailed=False))["logits"][0]

    found = [step(0, 0, 1), step(1, 0, 4)]
    backend.move_row(1, 0, 4)
    backend.clear_row(1, 4)
    found += [step(0, 4, 5), step(0, 5, 6)]
    assert_like(np.concatenate(found), reference_logits(model, tokens)[[0, 3, 4, 5]])
    assert not backend._caches[:, 1].any()


@without_gpu
def test_without_the_interpreter_a_machine_with_no_gpu_is_told_what_is_missing(olmoe, moeforge, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    for command, message in {
        ("build", "/no/such/model", "--target", "triton"): "gated on a GPU of sm80 or later, and this machine has none",
        ("gate", olmoe[1].folder): "needs an NVIDIA GPU (triton)",
        ("run", olmoe[1].folder, "--prompt", "1"): "needs an NVIDIA GPU (triton)",
    }.items():
        result = moeforge(*command)
        assert result.returncode == 2
        assert message in result.stderr


def test_a_bundle_suits_any_gpu_from_ampere_on_that_has_triton(olmoe, monkeypatch):
    def gpu_for(capability):
        monkeypatch.setattr(compatibility, "require_gpu", lambda: Gpu("NVIDIA Test", capability, 10**10, "test"))
        return compatibility.gpu_for(olmoe[1])

    assert [gpu_for(capability).capability for capability in (80, 120)] == [80, 120]
    with pytest.raises(BundleError, match="built for sm80, and this NVIDIA Test is sm75"):
        gpu_for(75)
    monkeypatch.setattr(compatibility, "has_triton", lambda: False)
    with pytest.raises(BundleError, match=r"runs on Triton, which is not installed.*pip install"):
        gpu_for(90)


@pytest.mark.thorough
def test_the_gate_names_a_faulty_kernel(olmoe, monkeypatch):
    experts = triton_program.OPERATORS["Experts"]
    monkeypatch.setitem(triton_program.OPERATORS, "Experts", lambda *operands: 1.1 * experts(*operands))
    failed = [check.detail for check in gate(olmoe[1].folder).checks if not check.passed]
    assert "first departs in the experts of layer 0" in failed[0]


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_bundles_match_transformers_with_the_same_rounded_experts(precision, tmp_path):
    model = exact_model("olmoe", intermediate_size=48, **ONE_LAYER)  # in blocks of 16
    bundle = built(model, tmp_path, "triton", precision, max_context=CONTEXT)
    assert with_experts_of(bundle, model) > 0
    token_lists = [random_tokens(length, length) for length in (22, 26, 24)]
    for tokens, logits in zip(token_lists, forced_logits(Engine.load(bundle.folder), token_lists, 20), strict=True):
        assert_like(logits, reference_logits(model, tokens))


@pytest.mark.thorough
def test_the_whole_gate_that_a_gpu_is_given_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_build, "CHUNK", 80)
    model = exact_model("mixtral", num_local_experts=4, num_key_value_heads=1, sliding_window=90)
    bundle = built(model, tmp_path, "triton", "fp16", max_context=160)
    engine, _ = gating.load_for_gate(bundle, no_progress)
    checkpoint, criteria = open_checkpoint(tmp_path / "source"), Criteria(read_budget(None, "fp16"))
    assert gating.gate_engine(engine, True, checkpoint, "mixtral", criteria, no_progress).passed
