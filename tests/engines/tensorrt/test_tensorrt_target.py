"""Through the real TensorRT-RTX builder. The graphs that it compiled then run on the CPU; the engines do not run."""

from itertools import cycle

import numpy as np
import onnx_ir as ir
import pytest

from moeforge.engines import footprint
from moeforge.engines.errors import BuildError
from moeforge.engines.tensorrt import lower
from moeforge.engines.tensorrt.build import profiles
from moeforge.export.checkpoint import open_checkpoint
from moeforge.pipeline import assembling, gate, traced
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.ort_program import OrtProgram
from tests.bundles import forced_logits
from tests.engines.gpu_bundles import built, exact_model, rehearsed, with_weights_of, without_gpu
from tests.tiny_models import FAMILIES, random_tokens, reference_logits, save

pytest.importorskip("tensorrt_rtx")

WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8}


def assert_matches(bundle, model, lengths=(40, 33, 36, 30), prefilled=26):
    """Four rows decode on the dense graph and, as they finish, on the sparse one."""
    token_lists = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    for tokens, logits in zip(token_lists, forced_logits(rehearsed(bundle), token_lists, prefilled), strict=True):
        np.testing.assert_allclose(logits, reference_logits(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "target"), list(zip(FAMILIES, cycle(["sm89", "sm86", "sm120", "sm121"]))))
def test_every_family_compiles_and_its_graphs_match_transformers(family, target, tmp_path):
    model = exact_model(family)
    bundle = built(model, tmp_path, target)
    assert sorted(file.name for file in bundle.folder.glob("*.engine")) == ["decode.engine", "prefill.engine"]
    assert bundle.manifest.plan.notes == []
    assert_matches(bundle, model)


@pytest.mark.parametrize(
    ("target", "precision", "least", "most"),
    [("sm120", "int4", 0.05, 0.11), ("sm86", "int8", 0.003, 0.007), ("sm75", "int8", 0.003, 0.007)],
)
def test_quantised_graphs_match_transformers_with_the_same_rounded_experts(target, precision, least, most, tmp_path):
    model = exact_model("olmoe")
    bundle = built(model, tmp_path, target, precision)
    assert least < with_weights_of(bundle, model) < most
    assert_matches(bundle, model)


def test_a_head_size_with_no_kernel_builds_unfused_and_says_so(tmp_path):
    model = exact_model("llama", head_dim=8)
    bundle = built(model, tmp_path, "sm86", "int4", max_context=50)
    assert [note.split(":")[0] for note in bundle.manifest.plan.notes] == [
        "The weights stay at 16 bits",
        "Attention is not fused",
    ]
    assert_matches(bundle, model)


def test_every_step_of_a_long_prompt_and_a_full_batch_lies_within_a_compiled_profile(tmp_path, monkeypatch):
    model = exact_model("mixtral", sliding_window=100)
    bundle = built(model, tmp_path, "sm80", max_batch=6)
    steps, run = [], OrtProgram.run

    def record(program, inputs, outputs):
        steps.append((*inputs["input_ids"].shape, *inputs["logit_positions"].shape))
        assert all(buffer.address % 256 == 0 for buffer in (inputs | outputs).values())
        assert inputs["key_cache.1"] == outputs["updated_key_cache.1"]
        run(program, inputs, outputs)

    monkeypatch.setattr(OrtProgram, "run", record)
    token_lists = [random_tokens(520 + row, row) for row in range(6)]
    logits = forced_logits(rehearsed(bundle, rows=6), token_lists, prefilled=516)

    np.testing.assert_allclose(logits[-1], reference_logits(model, token_lists[-1]), atol=1e-3, rtol=0)
    plan = bundle.manifest.plan
    assert [plan.graph_for(rows, 1) for rows in (4, 5)] == ["decode.onnx", "prefill.onnx"]  # 4 rows of 2 in 8 experts
    assert {rows for rows, _, _ in steps} == {1, 2, 3, 4, 5, 6}
    for step in steps:
        ranges = profiles(plan, 6)[plan.graph_for(*step[:2])]
        first = next(profile for profile in ranges if step[0] <= profile["rows"][2])
        assert all(low <= size <= high for size, (low, _, high) in zip(step, first.values(), strict=True))


def test_fp16_keeps_whatever_squares_or_exponentiates_the_residual_in_float32(tmp_path):
    model = exact_model("olmoe")
    model.model.embed_tokens.weight[:, 0] = 300  # its square is past float16's largest number
    bundle = built(model, tmp_path, "sm75")

    assert_matches(bundle, model)
    for name in bundle.manifest.plan.graphs:
        graph = ir.load(bundle.folder / name)
        ir.passes.common.ShapeInferencePass()(graph)
        types = {(node.op_type, node.inputs[0].dtype.name) for node in graph.graph if node.inputs}
        narrow = {op for op, dtype in types if dtype == "FLOAT16"}
        assert {"MatMul", "Attention", "TensorScatter"} <= narrow
        assert {("RMSNormalization", "FLOAT"), ("Softmax", "FLOAT"), ("TopK", "FLOAT")} <= types
        assert not narrow & {"RMSNormalization", "Softmax", "TopK", "Add", "ReduceSum"}


def test_no_weights_are_copied_and_the_manifest_counts_the_bytes(tmp_path):
    """A tied head with an odd vocabulary, like Granite's, which TensorRT would copy for either reason."""
    layers, vocabulary = 4, 20001
    model = exact_model("olmoe", **WIDE, num_hidden_layers=layers, vocab_size=vocabulary, tie_word_embeddings=True)
    bundle = built(model, tmp_path, "sm89", "int4", max_context=64)

    gpu = bundle.manifest.plan.gpu
    experts = 32 * 3 * 512 * 512  # in one layer
    assert gpu.activation_bytes["decode.engine"] < 2 * vocabulary * 512
    assert gpu.activation_bytes["prefill.engine"] < 2 * 2 * experts  # one layer is widened at a time
    others = sum(parameter.numel() for parameter in model.parameters()) - layers * experts
    expert_bytes = layers * experts * (1 / 2 + 2 / 32)
    assert gpu.weight_bytes_per_token == pytest.approx(2 * others + expert_bytes * 8 / 32, rel=0.01)
    assert gpu.row_bytes == 2 * layers * 2 * 128 * 128 * 2
    stored = (bundle.folder / "weights.bin").stat().st_size
    assert stored + gpu.row_bytes + gpu.activation_bytes["prefill.engine"] < gpu.memory_bytes
    census = footprint.take_census(open_checkpoint(tmp_path / "source").architecture.spec)
    assert footprint.weight_bytes(census, "int4", "tensorrt-rtx") == pytest.approx(stored, rel=0.01)


def test_a_decode_graph_that_copies_the_chosen_experts_fails_the_build(tmp_path, monkeypatch):
    def gather_then_multiply(model, text, define_ops=lower.define_ops):
        summed = "terms = Mul (wide_down, hidden_rows)\n    outputs = ReduceSum <keepdims = 0> (terms, last)"
        multiplied = """column = Unsqueeze (hidden, last)
            narrow = CastLike (column, its_down)
            product = MatMul (its_down, narrow)
            wide = CastLike (product, x)
            outputs = Squeeze (wide, last)"""
        define_ops(model, text.replace(summed, multiplied))

    monkeypatch.setattr(lower, "define_ops", gather_then_multiply)
    with pytest.raises(BuildError, match="copies weights as it decodes"):
        built(exact_model("olmoe", **WIDE | {"intermediate_size": 1024}, num_hidden_layers=1), tmp_path, "sm89")
    assert not (tmp_path / "bundle").exists()


def test_an_input_that_tensorrt_ignores_fails_the_build(tmp_path, monkeypatch):
    def trace_with_idle_input(*arguments, trace=traced.trace):
        model = trace(*arguments)
        model.graph.inputs.append(ir.val("lengths", ir.DataType.INT64, ["rows"]))
        return model

    monkeypatch.setattr(traced, "trace", trace_with_idle_input)
    with pytest.raises(BuildError, match=r"ignores an input of prefill\.onnx.*lengths"):
        built(exact_model("llama"), tmp_path, "sm89")


@without_gpu
def test_several_targets_share_one_trace_one_graph_check_and_one_file_of_weights(tmp_path, monkeypatch, moeforge):
    calls = []
    for name in ("trace_source", "gate_engine"):
        real = getattr(assembling, name)
        monkeypatch.setattr(assembling, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    source = save(exact_model("olmoe"), tmp_path / "tiny")
    command = ("build", source, "--target", "rtx3090,cpu,sm120,sm86", "--output", tmp_path / "out", "--quiet")

    printed = moeforge(*command).stdout.split()

    folders = [tmp_path / "out" / name for name in ("tiny-sm86-bf16", "tiny-cpu-int8", "tiny-sm120-bf16")]
    assert printed == list(map(str, folders))
    assert moeforge(*command).stdout.split() == printed  # and does nothing
    assert calls == ["trace_source", "gate_engine", "gate_engine"]
    first, _, last = map(open_bundle, folders)
    assert (first.folder / "weights.bin").samefile(last.folder / "weights.bin")
    assert first.manifest.files["decode.engine"] != last.manifest.files["decode.engine"]
    assert (last.manifest.plan.gpu.capability, last.manifest.gate["verdict"]) == (120, "graph checked, not yet run")
    assert gate(last.folder).passed
