"""Whole models on our kernels: on the GPU if there is one, and else on Triton's interpreter."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from moeforge.engines import triton_build, triton_tuner
from moeforge.export.checkpoint import open_checkpoint
from moeforge.gates.budget import read_budget
from moeforge.gates.gate import Criteria
from moeforge.pipeline import gate, gating
from moeforge.runtime import BundleError, Engine, compatibility
from moeforge.runtime.backend import Step
from moeforge.runtime.backends import load_backend
from moeforge.runtime.generation import Generation
from moeforge.runtime.gpu import Gpu
from moeforge.runtime.progress import no_progress
from moeforge.runtime.triton.cuda_graphs import bucket
from moeforge.runtime.triton.step_inputs import StepInputs
from moeforge.triton_ops import sampling, sparse_block
from moeforge.triton_ops.launching import INTERPRETED
from tests.bundles import forced_logits, operators
from tests.engines.gpu_bundles import built, exact_model, with_weights_of, without_gpu
from tests.tiny_models import FAMILIES, VOCABULARY, kl, random_tokens, reference_logits
from tests.triton_ops.tensors import on_any_device

pytestmark = on_any_device

VERDICT = "graph checked, not yet run" if INTERPRETED else "passed, but quality not judged"  # random weights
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


class Replays(dict):
    """Like CUDA graphs, these keep all that the host decided when they were captured."""

    def capture(self, key, enqueue):
        enqueue()
        self[key] = enqueue

    def replay(self, key):
        return self[key]()


def test_a_replayed_step_follows_new_tokens_and_lengths_and_a_moved_row(olmoe):
    model, bundle = olmoe
    backend, tokens = load_backend(bundle, 2, None), random_tokens(6)
    if INTERPRETED:
        backend._graphs = Replays()
    backend._caches.fill_(np.nan)

    def step(row, start, stop):
        return backend.run(Step(row, np.array([tokens[start:stop]]), np.array([start]), detailed=False))["logits"][0]

    found = [step(0, 0, 1), step(1, 0, 4)]
    backend.move_row(1, 0, 4)
    backend.clear_row(1, 4)
    found += [step(0, 4, 5), step(0, 5, 6)]
    assert_like(np.concatenate(found), reference_logits(model, tokens)[[0, 3, 4, 5]])


def test_steps_that_are_queued_ahead_change_no_token(olmoe, monkeypatch):
    """Rows that are sampled, scored and greedy. They end at different steps, and one where nothing foresees it."""
    engine, uploads, upload = Engine.load(olmoe[1].folder, max_batch=3), [], StepInputs.upload
    monkeypatch.setattr(StepInputs, "upload", lambda *arguments: uploads.append(upload(*arguments)))

    def generate():
        generations = [
            engine.prepare([5, 6], max_new_tokens=7, temperature=1.0, top_p=0.9, seed=3, ignore_eos=True),
            engine.prepare([7], max_new_tokens=3, logprobs=1, ignore_eos=True),
            engine.prepare([8, 9, 10], max_new_tokens=7, ignore_eos=True),
        ]
        for _ in engine.run(generations):
            generations[2].finished |= len(generations[2].tokens) == 3 + 4
        return [(generation.tokens, generation.scores) for generation in generations]

    ahead = generate()
    monkeypatch.setattr(Generation, "expects_more", False)
    uploads_ahead = len(uploads)
    assert generate() == ahead
    assert len(uploads) - uploads_ahead == 9
    assert uploads_ahead == 6 or not INTERPRETED  # a capture uploads too


def test_the_gpu_chooses_the_likeliest_token_and_the_host_applies_a_bias(olmoe):
    engine = Engine.load(olmoe[1].folder, max_batch=2)
    plain, biased = (engine.prepare([5, 6, 7], max_new_tokens=2, logit_bias=bias) for bias in ({}, {17: 50.0}))
    for _ in engine.run([plain, biased]):
        pass
    assert plain.tokens[3:] == engine.logits(plain.tokens[:-1])[2:].argmax(-1).tolist()
    assert biased.tokens[3:] == [17, 17]


def test_a_token_of_a_sparse_layer_takes_five_launches(olmoe, monkeypatch):
    backend, launched = load_backend(olmoe[1], 1, None), []
    backend._graphs, kernel = None, type(sampling._choose_tokens)
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda self, *a, **k: launched.append(self.fn.__name__) or run(self, *a, **k))
    backend.run(Step(0, np.array([[5]]), np.array([0]), detailed=False))
    layer = ["_project", "_decode_attention", "_project_and_score", "_gate_up", "_down"]
    assert launched == ["_dequantize", *layer, *layer, "_project", "_choose_tokens"]


def test_the_tuner_keeps_a_tiling_only_if_it_fits_and_is_clearly_faster(olmoe):
    backend, (step, *_) = load_backend(olmoe[1], 1, None), triton_tuner.typical_steps(VOCABULARY, 1, CHUNK)
    untuned = backend.run(replace(step, needs_logits=True))["logits"]
    offered = backend.tuning.candidates
    fast, barely, too_large = list(offered)[-3:]

    def cost(backend, step):
        backend.tuning.candidates, chosen = offered, backend.tuning.choices
        if too_large in chosen:
            raise OutOfResources(2, 1, "shared memory")
        return 1 - 0.2 * (chosen.get(fast) == offered[fast][-1]) - 0.005 * (barely in chosen)

    choices = triton_tuner.tune(backend, [step], math.inf, cost)
    assert choices == {fast: offered[fast][-1]}
    assert triton_tuner.tune(backend, [step], -math.inf, cost) == {}
    backend.retune({name: tilings[-1] for name, tilings in offered.items()})
    assert_like(backend.run(replace(step, needs_logits=True))["logits"][0], untuned[0])


@pytest.mark.skipif(INTERPRETED, reason="only a GPU is tuned")
def test_a_build_keeps_its_tilings_for_the_gpu_that_it_ran_on(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_tuner, "LEAST_BYTES_PER_TOKEN", 0)
    monkeypatch.setattr(triton_tuner, "LEAST_GAIN", -math.inf)  # every candidate wins
    monkeypatch.setattr(triton_tuner, "SECONDS", 15)
    _, bundle = build_case("llama", tmp_path)
    (choices,) = json.loads(bundle.read("tilings.json")).values()
    assert choices
    assert load_backend(bundle, 1, None).tuning.choices == choices
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another GPU")
    assert load_backend(bundle, 1, None).tuning.choices == {}


@pytest.mark.parametrize("size", [1, 2, 8, 9, 17, 100, 513, 1025, 4095])
def test_padding_adds_at_most_a_quarter(size):
    assert size <= bucket(size) <= min(1.25 * size, size + 127)
    assert bucket(bucket(size)) == bucket(size)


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
    experts = sparse_block.experts
    monkeypatch.setattr(sparse_block, "experts", lambda *operands: 1.1 * experts(*operands))
    failed = [check.detail for check in gate(olmoe[1].folder).checks if not check.passed]
    assert "first departs in the experts of layer 0" in failed[0]


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_bundles_match_transformers_with_the_same_rounded_weights(precision, tmp_path):
    model = exact_model("olmoe", intermediate_size=48, **ONE_LAYER)  # in blocks of 16
    bundle = built(model, tmp_path, "triton", precision, max_context=CONTEXT)
    assert with_weights_of(bundle, model) > 0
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
