"""`--experts plugin`, as far as it goes with no GPU: its graphs, and its functions under a mock of TensorRT.

No engine is built or run here. tests/runtime/test_gpu.py does that.
"""

import contextlib
import runpy
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from moeforge.engines import targets
from moeforge.engines.errors import BuildError
from moeforge.engines.job import Job
from moeforge.engines.tensorrt.build import write_graphs
from moeforge.engines.unpack import stored_weights
from moeforge.export.checkpoint import open_checkpoint
from moeforge.export.trace import trace
from moeforge.pipeline.traced import dimensions_of
from moeforge.runtime.gpu import Gpu
from moeforge.runtime.progress import no_progress
from moeforge.runtime.weight_file import map_weights
from tests.engines.gpu_bundles import exact_model, without_gpu
from tests.tiny_models import save

pytest.importorskip("triton")

TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16, "INT8": torch.int8}


@pytest.mark.parametrize("target", ["cpu", "sm89", "cuda", "triton"])
def test_other_targets_refuse_the_plugins_before_they_look_for_the_model(moeforge, target):
    result = moeforge("build", "/no/such/model", "--target", target, "--experts", "plugin")
    assert result.returncode == 2
    assert f"needs mainline TensorRT (sm87, sm90, sm100, sm110), and target {target} does not" in result.stderr


def test_mainline_takes_the_plugins_if_it_has_triton(monkeypatch):
    monkeypatch.setattr(targets, "find_gpu", lambda: Gpu("NVIDIA Test", 90, 10**10, "test"))
    monkeypatch.setattr(targets, "installed", lambda _: "10.15")
    assert targets.find_targets("h100", "plugin") == [targets.TARGETS["sm90"]]
    with pytest.raises(BuildError, match='must be standard or plugin, not "plugins"'):
        targets.find_targets("h100", "plugins")
    monkeypatch.setattr(targets, "has_triton", lambda: False)
    with pytest.raises(BuildError, match=r"needs Triton.*pip install"):
        targets.find_targets("h100", "plugin")


@pytest.fixture
def call(monkeypatch):
    """Does for a node what TensorRT would: asks for its outputs' shapes, makes room for them, and enqueues it."""
    described, implemented = {}, {}
    plugin = SimpleNamespace(
        Tensor=object,
        TensorDesc=object,
        register=lambda name: partial(described.__setitem__, name),
        impl=lambda name: partial(implemented.__setitem__, name),
        from_shape_expr=lambda shape, dtype: torch.full(shape, 99, dtype=dtype),
    )
    types = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int8", "int32")}
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(plugin=plugin, **types))
    monkeypatch.setitem(sys.modules, "tensorrt.plugin", plugin)
    runpy.run_module("moeforge.runtime.triton_plugins")

    def as_tensor(memory, device):
        interface = memory.__cuda_array_interface__
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3})))

    def wrapped(tensor):
        shape = tensor.shape
        return SimpleNamespace(
            dtype=tensor.dtype, shape=shape, shape_expr=shape, numel=tensor.numel, data_ptr=tensor.data_ptr()
        )

    def run(node, inputs):
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        name = f"{settings.pop('plugin_namespace')}::{node.op_type}"
        outputs = described[name](*map(wrapped, inputs), **settings)
        assert len(outputs) == len(node.outputs)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "as_tensor", as_tensor)
            patch.setattr(torch.cuda, "ExternalStream", int)
            patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
            patch.setattr(torch.Tensor, "new_empty", unless_empty)
            implemented[name](*map(wrapped, inputs), **settings, outputs=list(map(wrapped, outputs)), stream=1)
        return outputs

    return run


def unless_empty(tensor, *shape, **options):
    """The interpreter makes tensors of no size."""
    assert shape == (0,), "a plugin may not allocate"
    return torch.empty(0, dtype=tensor.dtype)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    model = exact_model("olmoe", num_hidden_layers=1, num_experts=4)
    checkpoint = open_checkpoint(save(model, tmp_path_factory.mktemp("source")))
    return model.model.layers[0].mlp, dimensions_of(checkpoint.architecture.spec, 32), trace(checkpoint, 32)


@without_gpu
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_the_graphs_plugin_nodes_give_transformers_experts(call, traced, precision, tmp_path):
    mlp, size, model = traced
    fp16_gpu = targets.Target("sm90", "tensorrt", ("fp16",), 90)  # the interpreter has no bfloat16
    plan = write_graphs(model.clone(), Job(tmp_path, fp16_gpu, precision, size, 16, no_progress, "plugin"))
    assert plan.decode_rows == 16
    stored = stored_weights(tmp_path)
    rounded = {
        f"experts.{name}": stored[f"layers.0.mlp.experts.{name}"].read(slice(None)).view_as(parameter)
        for name, parameter in mlp.experts.named_parameters()
    }
    for name, tokens in ((plan.decode_graph, 1), (plan.graph, 9)):
        graph = ir.load(tmp_path / name).graph
        route, experts = (node for node in graph if node.domain)
        assert experts.inputs[0].producer().attributes["to"].as_int() == ir.DataType.FLOAT16
        weights = []
        for value in experts.inputs[3:]:
            raw = map_weights(tmp_path)[value.name]
            assert value.is_graph_input()
            weights.append(torch.from_numpy(raw.data).view(TYPES[value.dtype.name]).view(*value.shape))

        x = torch.randn(tokens, 64, generator=torch.manual_seed(0)).half()
        routing = call(route, [x.float() @ mlp.gate.weight.T])
        found = call(experts, [x, *routing, *weights])[0]
        expected = torch.func.functional_call(mlp, rounded, x.float()[None])[0]
        assert (found - expected).norm() < 0.002 * expected.norm()
