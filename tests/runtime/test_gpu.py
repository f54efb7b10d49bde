"""Engines on a real GPU. `make test-gpu` runs these."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from moeforge.engines.errors import BuildError
from moeforge.engines.targets import find_target, find_targets
from moeforge.runtime import Engine
from moeforge.runtime.caches import cache_folder
from moeforge.runtime.device import Stripes
from moeforge.runtime.gpu import find_gpu
from tests.bundles import forced_logits
from tests.engines.gpu_bundles import built, exact_model, with_weights_of
from tests.tiny_models import FAMILIES, kl, random_tokens, reference_logits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(find_gpu() is None, reason="needs an NVIDIA GPU and its driver")]
each_way = pytest.mark.parametrize("way", ["triton", "auto", "plugin", "cuda"])


def assert_runs_like(model, bundle):
    """Six rows, past a chunk: both engines, all profiles, replayed steps and moved rows."""
    assert bundle.manifest.gate["verdict"] == "passed, but quality not judged"  # the weights are random
    token_lists = [random_tokens(530 + 4 * row, row) for row in range(6)]
    for tokens, logits in zip(token_lists, forced_logits(Engine.load(bundle.folder), token_lists, 520), strict=True):
        divergence = kl(reference_logits(model, tokens), logits)
        assert np.median(divergence[:520]) < 0.002  # medians, since rounding tips a tiny model's routers
        assert np.median(divergence[520:]) < 0.002


def build_here(model, folder, way, precision=None):
    """Skips a way of running whose library this machine lacks."""
    target, experts = ("auto", "plugin") if way == "plugin" else (way, "standard")
    try:
        (found,) = find_targets(target, experts)
    except BuildError as error:
        pytest.skip(str(error))
    if found.backend == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    return built(model, folder, target, precision, experts=experts)


def precision_here(precision):
    return precision if precision in find_target("auto").precisions else pytest.skip(f"this GPU has no {precision}")


@each_way
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_transformers(family, way, tmp_path):
    model = exact_model(family)
    assert_runs_like(model, build_here(model, tmp_path, way, "fp16"))


@each_way
@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_every_precision_matches_transformers_with_the_same_rounded_weights(precision, way, tmp_path):
    if way == "cuda":
        precision_here("bf16")
    model = exact_model("olmoe", intermediate_size=64)
    bundle = build_here(model, tmp_path, way, precision_here(precision))
    with_weights_of(bundle, model)
    assert_runs_like(model, bundle)


@pytest.mark.parametrize("way", ["auto", "triton"])
def test_an_activation_of_300_does_not_overflow_fp16(way, tmp_path):
    model = exact_model("olmoe")
    model.model.embed_tokens.weight[:, 0] = 300
    assert_runs_like(model, build_here(model, tmp_path, way, "fp16"))


@pytest.mark.parametrize("way", ["auto", "triton"])
def test_any_thread_may_step_and_the_first_load_leaves_its_records(way, tmp_path):
    bundle = build_here(exact_model("mixtral"), tmp_path, way)
    checked = set(cache_folder().glob("checked/*"))
    engine = Engine.load(bundle.folder)
    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(engine.generate, [[5, 6, 7]], max_new_tokens=8).result()

    assert elsewhere == engine.generate([[5, 6, 7]], max_new_tokens=8)
    assert len(set(cache_folder().glob("checked/*")) - checked) == 1
    kernels = list(cache_folder().glob(f"kernels/{bundle.manifest.files.get('decode.engine')}-*"))
    assert len(kernels) == (bundle.manifest.plan.backend == "tensorrt-rtx")


def test_striped_copies_and_zeroes_match_numpy():
    from moeforge.runtime.cuda_device import CudaDevice

    device, expected = CudaDevice(), np.arange(240, dtype=np.uint8).reshape(2, 3, 40)
    address, found = device.hold(expected), np.empty_like(expected)
    device.copy(address, address + 120, Stripes(runs=3, width=16, pitch=40))
    device.zero(address, Stripes(runs=3, width=8, pitch=40))
    device.download(address, found)

    expected[1, :, :16] = expected[0, :, :16]
    expected[0, :, :8] = 0
    np.testing.assert_array_equal(found, expected)
