from collections import Counter

import pytest

from moeforge.export import trace
from moeforge.export.checkpoint import open_checkpoint
from tests.tiny_models import save, tiny_model


def outline(model):
    graph = model.graph
    return (
        Counter(node.op_type for node in graph if node.op_type not in ("Constant", "Reshape", "Concat")),
        [(value.name, value.shape, value.dtype) for value in (*graph.inputs, *graph.outputs)],
        {name: value.shape for name, value in graph.initializers.items() if name.endswith(("weight", "proj", "bias"))},
    )


@pytest.mark.parametrize("dense", [[0, 2], [0, 1, 3]], ids=str)
def test_copied_layers_make_the_graph_that_tracing_them_all_would(dense, tmp_path):
    """test_families.py compares such graphs' values with transformers'."""
    model = tiny_model("qwen2_moe", num_hidden_layers=4, mlp_only_layers=dense)
    checkpoint = open_checkpoint(save(model, tmp_path))
    assert outline(trace.trace(checkpoint, 64)) == outline(trace._export(checkpoint.architecture.spec, 64))
