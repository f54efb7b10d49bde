"""Holds the device layer's calls against NVIDIA's installed bindings. Stand-ins give the answers: this is not a run."""

import gc
from unittest.mock import Mock, create_autospec

import numpy as np
import pytest

from moeforge.runtime import BundleError
from moeforge.runtime.device import Buffer, Stripes
from moeforge.runtime.gpu import Gpu, require_gpu
from tests.engines.gpu_bundles import without_gpu

driver = pytest.importorskip("cuda.bindings.driver")
trt = pytest.importorskip("tensorrt_rtx")

from moeforge.runtime.cuda_device import CudaDevice  # noqa: E402
from moeforge.runtime.tensorrt_program import TensorRtProgram  # noqa: E402

pytestmark = without_gpu


@pytest.fixture
def calls(monkeypatch):
    """Each real binding converts its arguments, which checks them, before it finds that it has no driver to call."""
    answers = {
        "cuDriverGetVersion": [13000],
        "cuDeviceGet": [driver.CUdevice(0)],
        "cuDeviceGetName": [b"NVIDIA Test\0junk"],
        "cuDeviceGetAttribute": [8],
        "cuDeviceTotalMem": [10**10],
        "cuDeviceGetUuid": [driver.CUuuid()],
        "cuDevicePrimaryCtxRetain": [driver.CUcontext(1)],
        "cuStreamCreate": [driver.CUstream(7)],
        "cuMemGetInfo": [10**9, 10**10],
        "cuMemAlloc": [driver.CUdeviceptr(1 << 40)],
        "cuStreamEndCapture": [driver.CUgraph(2)],
        "cuGraphInstantiate": [driver.CUgraphExec(3)],
    }
    made = []

    def answering(name, binding):
        def call(*arguments):
            with pytest.raises(RuntimeError):
                binding(*arguments)
            if name != "cuCtxSetCurrent":
                made.append(name)
            return driver.CUresult.CUDA_SUCCESS, *answers.get(name, [])

        return call

    try:
        driver.cuInit(0)
        pytest.skip("a driver is installed, and would be handed made-up addresses")
    except RuntimeError:
        pass
    for name in dir(driver):
        if name.startswith("cu") and name[2].isupper():
            monkeypatch.setattr(driver, name, answering(name, getattr(driver, name)))
    yield made
    gc.collect()


def stand_in_engine(*greatest_shapes):
    """It has only the attributes of the real classes."""
    engine = create_autospec(trt.ICudaEngine, instance=True, spec_set=True)
    engine.num_optimization_profiles = len(greatest_shapes)
    engine.get_tensor_profile_shape = lambda _, profile: [trt.Dims([1, 1])] * 2 + [trt.Dims(greatest_shapes[profile])]
    configs = [Mock(spec_set=trt.IRuntimeConfig) for _ in greatest_shapes]
    cache = configs[0].create_runtime_cache.return_value = Mock(spec_set=trt.IRuntimeCache)
    cache.serialize.return_value = b"kernels"
    contexts = [Mock(spec_set=trt.IExecutionContext) for _ in greatest_shapes]
    engine.create_runtime_config = Mock(side_effect=configs)
    engine.create_execution_context = Mock(side_effect=contexts)
    return engine, configs, contexts


def step(program, rows, tokens):
    program.run({"input_ids": Buffer(256, "INT64", (rows, tokens))}, {})


def test_the_driver_bindings_accept_every_call_and_memory_is_given_back(calls):
    assert require_gpu() == Gpu("NVIDIA Test", 88, 10**10, f"{'00' * 16}-13000")
    device, array = CudaDevice(), np.zeros(8, np.float32)
    address = device.hold(array)
    device.download(address, array)
    device.copy(address, address + 16, Stripes(2, 4, 8))
    device.zero(address, Stripes(2, 4, 8))
    assert (address, device.stream, device.free_bytes()) == (1 << 40, 7, 10**9)
    del device
    assert {"cuMemFree", "cuStreamDestroy"} == set(calls[-2:])


def test_mainline_captures_a_repeated_decode_step_and_drops_the_graph_when_the_rows_change(calls):
    engine, _, (prompt, batch) = stand_in_engine((1, 512), (16, 1))
    program = TensorRtProgram(trt, engine, CudaDevice(), {}, (512, 64), kernels=None)
    prompt.execute_async_v3.side_effect = lambda _: not calls.append("prompt")
    batch.execute_async_v3.side_effect = lambda _: not calls.append("batch")
    calls.clear()

    for shape in [(1, 512), (1, 512), (9, 1), (9, 1), (9, 1), (8, 1)]:
        step(program, *shape)

    capture = ["cuStreamBeginCapture", "batch", "cuStreamEndCapture", "cuGraphInstantiate", "cuGraphDestroy"]
    assert calls == ["prompt", "prompt", "batch", *capture, *["cuGraphLaunch"] * 2, "cuGraphExecDestroy", "batch"]
    batch.set_input_shape.return_value = False
    with pytest.raises(BundleError, match=r"could not take input_ids of shape \(7, 1\)"):
        step(program, 7, 1)


def test_tensorrt_rtx_is_asked_to_capture_decode_and_gets_its_kernels_back_at_the_next_start(calls, tmp_path):
    for _ in range(2):
        engine, (prompt, batch), _ = stand_in_engine((1, 512), (16, 1))
        TensorRtProgram(trt, engine, CudaDevice(), {}, (512, 64), tmp_path / "new" / "kernels")
    prompt.create_runtime_cache.return_value.deserialize.assert_called_once_with(b"kernels")
    whole = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    assert [config.cuda_graph_strategy == whole for config in (prompt, batch)] == [False, True]
