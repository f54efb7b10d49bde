"""The exported file, in stock ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from moeforge.pipeline import export
from tests.bundles import operators
from tests.tiny_models import random_tokens, reference_logits, save, tiny_model


def exported(model, folder):
    return export(save(model, folder / "source"), folder / "onnx")


class Session:
    def __init__(self, graph, rows, capacity):
        self.session = ort.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self.caches = {
            given.name: np.zeros((rows, given.shape[1], capacity, given.shape[3]), np.float32)
            for given in self.session.get_inputs()[3:]
        }

    def step(self, tokens, past_lengths):
        inputs = {
            "input_ids": np.array(tokens),
            "past_lengths": np.array(past_lengths),
            "logit_positions": np.arange(len(tokens[0])),
        }
        logits, *caches = self.session.run(
            ["logits", *(f"updated_{name}" for name in self.caches)], inputs | self.caches
        )
        self.caches = dict(zip(self.caches, caches, strict=True))
        return logits


@pytest.mark.parametrize("family", ["olmoe", "granitemoe", "qwen2_moe", "ministral"])
def test_it_passes_the_checker_and_matches_transformers_at_any_batch_and_length(family, tmp_path):
    model = tiny_model(family)
    graph = exported(model, tmp_path)
    onnx.checker.check_model(graph, full_check=True)

    for rows, length in [(1, 1), (1, 40), (3, 30)]:
        tokens = [random_tokens(length + 1, seed) for seed in range(rows)]
        expected = np.stack([reference_logits(model, row) for row in tokens])
        session = Session(graph, rows, capacity=length + 3)
        prefill = session.step([row[:-1] for row in tokens], [0] * rows)
        decode = session.step([row[-1:] for row in tokens], [length] * rows)
        np.testing.assert_allclose(np.concatenate([prefill, decode], axis=1), expected, atol=1e-3, rtol=0)


def test_the_graph_uses_the_custom_ops_and_does_not_grow_with_the_experts(tmp_path):
    few = exported(tiny_model("olmoe", num_experts=4), tmp_path / "few")
    many = exported(tiny_model("olmoe", num_experts=64), tmp_path / "many")
    counts = operators(many)
    assert counts == operators(few)
    assert [counts[op] for op in ("TopKRoute", "Experts", "KVCacheUpdate", "CachedAttention")] == [2, 2, 4, 2]
    assert b".py" not in many.read_bytes()  # no stack traces, with their local paths


def test_an_expert_that_no_token_chose_is_never_computed(tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1)
    graph = exported(model, tmp_path)
    tokens = random_tokens(2)
    routing = model(torch.tensor([tokens]), output_router_logits=True).router_logits[0]
    idle = sorted(set(range(8)) - set(routing.topk(2).indices.flatten().tolist()))

    stored = onnx.load(graph, load_external_data=False).graph.initializer
    place = next(onnx.external_data_helper.ExternalDataInfo(t) for t in stored if t.name.endswith("down_proj"))
    weights = np.memmap(graph.with_name(place.location), np.float32, "r+", place.offset, (8, 64, 32))
    weights[idle] = np.nan  # would survive a multiplication by zero
    weights.flush()

    logits = Session(graph, rows=1, capacity=2).step([tokens], [0])
    np.testing.assert_allclose(logits[0], reference_logits(model, tokens), atol=1e-3, rtol=0)
