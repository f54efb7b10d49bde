import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.engines.unpack import stored_weights
from moeforge.gates.rounded_weights import adopt_weights
from moeforge.pipeline import build
from moeforge.runtime import Engine
from moeforge.runtime.backend import Step
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from tests.bundles import forced_logits
from tests.tiny_models import VOCABULARY, random_tokens, reference_logits, save, tiny_model

PRODUCT_TESTS = Path(__file__).with_name("test_products.py")

# Between them: every instruction, heads that fill no page, a window, and panels that do not divide into streams.
CASES = {
    "olmoe": ("int8", {"clip_qkv": 0.8, "attention_bias": True, "head_dim": 16, "intermediate_size": 48}),
    "qwen2_moe": ("int8", {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1}),
    "qwen3_moe": ("int8", {"head_dim": 40, "num_attention_heads": 6, "use_sliding_window": True, "sliding_window": 21}),
}


@pytest.fixture(scope="module", params=CASES)
def rounded(request, tmp_path_factory):
    """A bundle, and transformers' model with the same rounded weights."""
    precision, changes = CASES[request.param]
    folder, model = tmp_path_factory.mktemp("kernels"), tiny_model(request.param, **changes)
    bundle = build(save(model, folder / "source"), output=folder / "bundle", target="cpu", precision=precision)
    adopt_weights([(name.removeprefix("model."), p) for name, p in model.named_parameters()], stored_weights(bundle))
    return bundle, model


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    return build(
        save(tiny_model("mixtral"), folder / "source"), output=folder / "bundle", target="cpu", precision="int4"
    )


def step(backend, tokens, past=0, row=0):
    return backend.run(Step(row, np.array([tokens]), np.array([past]), detailed=True))["logits"][0]


def test_prefill_and_batched_decode_match_transformers_on_the_same_weights(rounded):
    bundle, model = rounded
    passages = [random_tokens(length, seed=length) for length in (61, 50, 37)]
    engine = Engine.load(bundle)
    assert engine.bundle.manifest.plan.backend == "cpu-kernels"
    for tokens, logits in zip(passages, forced_logits(engine, passages, prefilled=19), strict=True):
        np.testing.assert_allclose(logits, reference_logits(model, tokens), atol=2e-3, rtol=0)


@settings(max_examples=20)
@given(chunks=st.lists(st.integers(1, 40), min_size=2, max_size=5), threads=st.integers(1, 5), row=st.integers(0, 2))
def test_logits_are_the_same_to_the_bit_however_the_work_is_split(rounded, int4, chunks, threads, row):
    bundle, tokens = open_bundle(rounded[0] if len(chunks) % 2 else int4), random_tokens(sum(chunks))
    backend, starts = load_backend(bundle, 3, threads), np.cumsum([0, *chunks])
    parts = [step(backend, tokens[at : at + count], at, row) for at, count in zip(starts, chunks, strict=False)]
    np.testing.assert_array_equal(np.concatenate(parts), step(load_backend(bundle, 1, 1), tokens))


def test_engines_that_run_at_once_do_not_disturb_each_other(rounded):
    def generate(_):
        return Engine.load(rounded[0], threads=3).generate([[5, 6, 7]], max_new_tokens=60, ignore_eos=True)[0].token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(3))) == [generate(0)] * 3


@pytest.mark.parametrize("gain", ["layers.0.input_layernorm.weight", "layers.1.post_attention_layernorm.weight"])
def test_a_nan_reaches_the_logits_and_is_not_rounded_away(rounded, gain):
    backend = load_backend(open_bundle(rounded[0]), 1, 1)
    backend._weights[gain].data.view(np.float32)[3] = torch.nan  # the map is private
    assert np.isnan(step(backend, [5, 6, 7])).all()


@pytest.mark.parametrize(
    ("tokens", "past", "row"), [([VOCABULARY], 0, 0), ([-1], 0, 0), ([5, 6], 639, 0), ([5], 0, 2), ([5] * 600, 0, 0)]
)
def test_a_step_beyond_the_limits_never_reaches_the_kernels(rounded, tokens, past, row):
    with pytest.raises(IndexError):
        step(load_backend(open_bundle(rounded[0]), 2, 1), tokens, past, row)


def on_processor(name, features, script, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True)


@pytest.mark.thorough
def test_the_portable_kernels_give_the_same_logits(rounded, tmp_path):
    """Those that a processor without AVX2, or an Arm one, compiles."""
    bundle, model = rounded
    tokens = random_tokens(23)
    script = "import sys, numpy, moeforge.runtime as r; numpy.save(sys.argv[2], r.Engine.load(sys.argv[1]).logits({}))"
    on_processor("generic", "", script.format(tokens), bundle, tmp_path / "logits.npy")
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), reference_logits(model, tokens), atol=2e-3, rtol=0)


@pytest.mark.thorough
def test_the_portable_product_is_exact_too():
    on_processor("generic", "", "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))", PRODUCT_TESTS)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="Numba compiles only for the host's architecture")
def test_the_product_compiles_to_vnni_where_there_is_avx512():
    script = """
from numba import types
from moeforge.runtime.cpu import products, tiles
rows, one = types.UniTuple(types.int64, tiles.ROWS), types.UniTuple(types.int64, 1)
products._multiply.compile((rows, rows, types.int64, one, one, types.int64, types.int64, types.int64))
print(*products._multiply.inspect_asm().values())
"""
    assembly = on_processor("znver4", "+avx2,+avx512f,+avx512bw,+avx512vnni", script)
    assert sum("vpdpwssd" in line and "zmm" in line for line in assembly.splitlines()) >= 8 * (2 + 4)
