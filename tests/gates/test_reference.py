import numpy as np
import pytest
import torch

from moeforge.export.checkpoint import open_checkpoint
from moeforge.gates.imitation import Imitation
from moeforge.gates.reference import Reference
from tests.tiny_models import FAMILIES, random_tokens, reference_logits, save, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_at_a_time_gives_the_whole_models_logits_for_each_passage(family, tmp_path):
    model, passages = tiny_model(family), [random_tokens(40, 1), random_tokens(7, 2)]
    reference = Reference(open_checkpoint(save(model, tmp_path)), passages)

    residual, seen = reference.embed(), []
    for layer, run in reference.layers():
        assert all(parameter.is_meta for earlier in seen for parameter in earlier.parameters())
        residual, _ = run(residual)
        seen.append(layer)

    expected = np.concatenate([reference_logits(model, tokens) for tokens in passages])
    np.testing.assert_allclose(reference.logits(residual).detach(), expected, atol=1e-4, rtol=0)


def test_imposed_experts_are_weighed_by_the_models_own_router():
    block = tiny_model("olmoe").model.layers[0].mlp
    x = torch.randn(1, 1, 64, generator=torch.Generator().manual_seed(0))
    probabilities = (x[0, 0] @ block.gate.weight.T).softmax(-1)
    unlikeliest = probabilities.argsort()[:3]

    with Imitation("exact", -probabilities.unsqueeze(0)):
        mixed = block(x)

    expected = torch.zeros(64)
    for expert in unlikeliest:
        gate, up = (block.experts.gate_up_proj[expert] @ x[0, 0]).chunk(2)
        expected += probabilities[expert] * (block.experts.down_proj[expert] @ (gate * gate.sigmoid() * up))
    torch.testing.assert_close(mixed[0, 0], expected)
