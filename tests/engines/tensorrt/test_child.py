import os
import signal
import subprocess
import sys

import onnx_ir as ir
import psutil
import pytest

from moeforge.engines.errors import BuildError
from moeforge.engines.tensorrt.child import compile_in_child
from moeforge.engines.tensorrt.compile import Order, fuses_attention

trt = pytest.importorskip("tensorrt_rtx")


def attention(head_size, tokens=1):
    query, cache = f"float16[1, 4, {tokens}, {head_size}]", f"float16[1, 2, 4096, {head_size}]"
    text = f"g ({query} q, {cache} k, bool[1, 1, {tokens}, 4096] m) => ({query} y) {{ y = Attention (q, k, k, m) }}"
    return ir.from_onnx_text(f'<ir_version: 11, opset_import: ["" : 24]> {text}')


def order_for(graph):
    return Order(str(graph), str(graph.with_suffix(".engine")), "tensorrt-rtx", 89, [{}], "")


def builds(model):
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(ir.to_proto(model).SerializeToString())
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    return builder.build_serialized_network(network, config) is not None


@pytest.mark.parametrize("head_size", [8, 12, 16, 20, 24, 80, 96, 128, 256, 264])
def test_the_builder_fuses_just_the_head_sizes_that_it_is_expected_to(head_size):
    assert all(builds(attention(head_size, tokens)) for tokens in (1, 512)) == fuses_attention(head_size)


def test_progress_is_passed_on_and_a_refusal_comes_back_with_its_reason(tmp_path):
    model = attention(64)
    ir.save(model, tmp_path / "fine.onnx")
    model.graph[0].op_type = "Unheard"
    ir.save(model, tmp_path / "broken.onnx")
    seen = []

    compile_in_child(order_for(tmp_path / "fine.onnx"), lambda done, total: seen.append(done / total))

    assert seen == sorted(seen)
    assert 0 < seen[0] < seen[-1] <= 1
    with pytest.raises(BuildError, match=r"could not compile broken\.onnx.*Unheard"):
        compile_in_child(order_for(tmp_path / "broken.onnx"), print)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="holds the compiler up with a named pipe")
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_the_compiler_ends_with_its_parent(tmp_path, ending):
    order = order_for(tmp_path / "graph.onnx")
    ir.save(attention(64), order.graph)
    os.mkfifo(order.engine)  # which nobody reads, so the compiler never finishes
    script = f"""
import signal
from moeforge.engines.tensorrt.child import Order, compile_in_child
signal.signal(signal.SIGINT, signal.default_int_handler)
compile_in_child({order!r}, print)
"""
    parent = psutil.Popen([sys.executable, "-u", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert parent.stdout.readline()  # of progress
    (compiler,) = parent.children()

    parent.send_signal(getattr(signal, ending))
    parent.communicate(timeout=10)

    for survivor in psutil.wait_procs([compiler], timeout=2)[1]:
        status = survivor.status()
        survivor.kill()
        assert status == psutil.STATUS_ZOMBIE  # where no init process collects orphans
