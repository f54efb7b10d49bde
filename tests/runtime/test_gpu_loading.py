"""What loading a GPU bundle does on the host: refusals, rows, and the check at first load. No GPU runs here."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from moeforge.engines.rehearsal import HostDevice, load_rehearsal
from moeforge.pipeline.gating import runs_here
from moeforge.runtime import BundleError, compatibility
from moeforge.runtime.backend import Step
from moeforge.runtime.backends import load_backend
from moeforge.runtime.cpu_backend import open_session, session_options
from moeforge.runtime.cuda_session import heavy_operators_on_cpu, open_cuda_session
from moeforge.runtime.gpu import Gpu
from moeforge.runtime.gpu_backend import GpuBackend
from moeforge.runtime.ort_program import OrtProgram
from moeforge.runtime.self_check import EXPECTED, LIMIT, check_once, position_errors
from tests.engines.gpu_bundles import built, exact_model, without_gpu
from tests.gates.faults import GENERATION_FAULTS
from tests.tiny_models import reference_logits

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built(exact_model("olmoe"), tmp_path_factory.mktemp("gpu"), "sm89")


@without_gpu
def test_with_no_driver_run_names_the_cure_and_exits_with_2_without_loading_torch_or_tensorrt(bundle):
    script = """
import atexit, sys
from moeforge.pipeline.cli import main
atexit.register(lambda: print(sorted({"torch", "tensorrt_rtx"} & sys.modules.keys())))
import moeforge.runtime.tensorrt_program, moeforge.runtime.cuda_session, moeforge.runtime.self_check
main()
"""
    command = [sys.executable, "-c", script, "run", bundle.folder, "--prompt", "1 2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "[]\n")
    (message,) = result.stderr.splitlines()
    assert "needs an NVIDIA GPU (sm89)" in message
    assert f"moeforge build {bundle.manifest.origin.model} --target cpu" in message


@pytest.mark.parametrize(
    ("versions", "gpu", "expected"),
    [
        ({}, (86, 10**10), r"built for sm89, and this NVIDIA Test is sm86.* build \S+ --target auto --precision bf16"),
        ({}, (75, 10**10), r"is sm75.* --target auto --max-context 4096"),
        ({}, (89, 10**6), r"needs 2\d\.\d MB of GPU memory for one row, and this NVIDIA Test has 1\.0 MB"),
        ({"tensorrt-rtx": "1.2.0"}, (89, 10**10), r"for tensorrt-rtx 1\.2\.0.* --target sm89 .* --output \S+bundle$"),
        ({"platform": "Plan9-mips"}, (89, 10**10), r"for platform Plan9-mips.* --target sm89 "),
    ],
)
def test_a_bundle_for_another_machine_is_refused_before_any_file_is_read(bundle, monkeypatch, versions, gpu, expected):
    monkeypatch.setattr(compatibility, "require_gpu", lambda: Gpu("NVIDIA Test", *gpu, "test"))
    recipe = bundle.manifest.recipe
    assert versions.keys() <= recipe.versions.keys()
    manifest = replace(bundle.manifest, recipe=replace(recipe, versions=recipe.versions | versions))
    with pytest.raises(BundleError, match=expected):
        load_backend(replace(bundle, folder=bundle.folder / "absent-bundle", manifest=manifest), 1, None)


@pytest.mark.parametrize(
    ("memory", "version", "message"),
    [(10**10, "9.9", "this machine has 9.9"), (10**6, None, "of GPU memory for one row")],
)
def test_a_gate_beside_the_bundles_gpu_ends_with_the_refusal(bundle, moeforge, monkeypatch, memory, version, message):
    installed = compatibility.installed
    monkeypatch.setattr(compatibility, "require_gpu", lambda: Gpu("NVIDIA Test", 89, memory, "test"))
    monkeypatch.setattr(
        compatibility, "installed", lambda name: (name == "tensorrt-rtx" and version) or installed(name)
    )
    result = moeforge("gate", bundle.folder)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_graph_is_checked_beside_another_gpu_and_in_a_build_for_a_larger_card(bundle, monkeypatch):
    monkeypatch.setattr(compatibility, "require_gpu", lambda: Gpu("NVIDIA Test", 86, 10**10, "test"))
    assert not runs_here(bundle)
    monkeypatch.setattr(compatibility, "require_gpu", lambda: Gpu("NVIDIA Test", 89, 10**6, "test"))
    assert (runs_here(bundle), runs_here(bundle, building=True)) == (True, False)


@pytest.mark.parametrize(("room_in_rows", "expected"), [(-1, 1), (3.9, 3), (100, 16)])
def test_the_cache_takes_as_many_rows_as_fit(bundle, room_in_rows, expected):
    row = 2 * 2 * 2 * 640 * 16 * 2  # keys and values, layers, heads, positions, head size, bytes
    device = HostDevice()
    device.free_bytes = lambda: int(10**6 + room_in_rows * row)
    assert bundle.manifest.plan.gpu.row_bytes == row
    assert GpuBackend(bundle.manifest, device, {}, "BFLOAT16", max_rows=16, spare_bytes=10**6).rows == expected


def test_a_step_allocates_nothing_and_brings_back_only_the_last_logits(bundle):
    device, sizes = HostDevice(), []
    backend = load_rehearsal(bundle, 2, device)
    device.allocate = None
    device.download = lambda address, array: sizes.append(array.size) or HostDevice.download(device, address, array)

    logits = backend.run(Step(1, np.array([[5, 6, 7]]), np.array([0]), detailed=False))["logits"]

    assert sizes == [300]
    np.testing.assert_allclose(logits[0, 0], reference_logits(exact_model("olmoe"), [5, 6, 7])[-1], atol=1e-3)


def test_a_right_device_passes_the_first_load_check_once_and_is_left_with_an_empty_cache(bundle, monkeypatch):
    device, allocated = HostDevice(), []
    device.hold = lambda array: allocated.append(array) or array.ctypes.data
    backend = load_rehearsal(bundle, 5, device)

    check_once(bundle, backend, "right")

    assert not allocated[-1].any()
    monkeypatch.setattr(backend, "run", None)
    check_once(bundle, backend, "right")
    with pytest.raises(TypeError):
        check_once(bundle, backend, "another")


def forget_the_past(inputs):
    if inputs["input_ids"].shape[1] == 1:
        HostDevice().upload(inputs["past_lengths"].address, np.zeros(inputs["past_lengths"].shape, np.int64))


def use_the_first_rows_position(inputs):
    lengths = np.empty(inputs["past_lengths"].shape, np.int64)
    HostDevice().download(inputs["past_lengths"].address, lengths)
    HostDevice().upload(inputs["past_lengths"].address, np.full_like(lengths, lengths[0]))


def spoil_the_cache(inputs):
    HostDevice().upload(inputs["value_cache.1"].address + 4 * 16 * 600, np.full(1, np.nan, np.float32))


@pytest.mark.parametrize(
    ("fault", "phase"),
    [
        (forget_the_past, "decode with 1 row"),
        (use_the_first_rows_position, "decode with 5 rows"),
        (spoil_the_cache, "prefill"),
    ],
)
def test_a_faulty_device_is_refused_at_every_load(bundle, monkeypatch, fault, phase):
    def run_with_fault(program, inputs, outputs, run=OrtProgram.run):
        fault(inputs)
        run(program, inputs, outputs)

    monkeypatch.setattr(OrtProgram, "run", run_with_fault)
    for _ in range(2):
        with pytest.raises(BundleError, match=f"wrong results on this GPU.* in {phase} its"):
            check_once(bundle, load_rehearsal(bundle, 5), "faulty")


@pytest.mark.parametrize("fault", GENERATION_FAULTS)
def test_a_device_that_only_generates_wrongly_is_refused(bundle, monkeypatch, fault):
    plant, words = GENERATION_FAULTS[fault]
    plant(monkeypatch, GpuBackend)
    with pytest.raises(BundleError, match=f"wrong results on this GPU.* generating .*{words}"):
        check_once(bundle, load_rehearsal(bundle, 9), "faulty")


def test_the_stored_outputs_are_transformers_own_and_bfloat16_arithmetic_would_pass(bundle):
    model, stored = exact_model("olmoe"), np.load(bundle.folder / EXPECTED)
    tokens = stored["tokens"].tolist()
    assert EXPECTED in bundle.manifest.files
    np.testing.assert_allclose(stored["logits"], reference_logits(model, tokens), atol=1e-3)
    assert np.median(position_errors(reference_logits(model.bfloat16(), tokens), stored["logits"])) < LIMIT / 3


@without_gpu
def test_a_cuda_provider_that_cannot_start_is_an_error_and_not_a_run_on_the_cpu(olmoe):
    with pytest.raises(BundleError, match="CUDA provider did not start"):
        open_cuda_session(olmoe.bundle / "model.onnx", stream=1)


def test_heavy_operators_that_land_on_the_cpu_are_found(olmoe):
    options = session_options(1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    found = heavy_operators_on_cpu(open_session(olmoe.bundle / "model.onnx", options))
    assert {"GroupQueryAttention", "MoE"} <= set(found)
