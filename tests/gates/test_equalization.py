"""Columns that were traded against what feeds them cost a quantised model nothing."""

import pytest
import torch

from moeforge.engines import equalize
from moeforge.gates.equalization import EQUALIZATION
from moeforge.pipeline import GateError, build
from moeforge.pipeline.gating import load_for_gate
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.progress import no_progress
from tests.gates.trained import trade_with_mlp_norms
from tests.tiny_models import kl, random_tokens, reference_logits, save, tiny_model

TOKENS = random_tokens(48)


def traded(factor):
    """At every kind of site. The model computes what it did before."""
    model = trade_with_mlp_norms(tiny_model("qwen2_moe", mlp_only_layers=[0]), factor)
    pairs = [(model.model.norm.weight[3:4], model.lm_head.weight[:, 3])]
    for layer in model.model.layers:
        attention, dense = layer.self_attn, getattr(layer.mlp, "shared_expert", layer.mlp)
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        pairs.append((layer.input_layernorm.weight[5:6], *(part.weight[:, 5] for part in qkv)))
        pairs.append((dense.up_proj.weight[7], dense.down_proj.weight[:, 7]))
        pairs.append((attention.v_proj.weight[18], attention.o_proj.weight[:, 34::16]))  # two heads share a value
        attention.v_proj.bias[18] /= factor
    experts = model.model.layers[1].mlp.experts
    pairs += [(experts.gate_up_proj[expert, 32 + expert], experts.down_proj[expert, :, expert]) for expert in range(8)]
    for feed, *columns in pairs:
        feed /= factor
        for column in columns:
            column *= factor
    return model


def built(model, folder, **options):
    return open_bundle(build(save(model, folder / "source"), output=folder / "bundle", max_context=48, **options))


@pytest.mark.parametrize(
    ("factor", "target", "precision"),
    [
        (1024, "cpu", "int8"),
        (1 / 1024, "cpu", "int8"),
        (1024, "cpu", "int4"),
        pytest.param(1024, "sm89", "int8", marks=pytest.mark.thorough),
    ],
)
def test_a_traded_model_is_quantised_as_well_as_the_original(factor, target, precision, tmp_path):
    expected, divergences = reference_logits(traded(1), TOKENS), []
    torch.testing.assert_close(reference_logits(traded(factor), TOKENS), expected)
    for each in (1, factor):
        bundle = built(traded(each), tmp_path, target=target, precision=precision)
        assert (EQUALIZATION in bundle.manifest.files) == (each != 1)
        divergences.append(kl(expected, load_for_gate(bundle, no_progress)[0].logits(TOKENS)).mean())
    assert divergences[1] == pytest.approx(divergences[0], rel=0.01)


def test_a_factor_that_does_not_cancel_fails_the_gate(tmp_path, monkeypatch):
    def forgetful(value, scale=equalize._scale, **exponents):
        if not value.name.endswith("v_proj.bias"):
            scale(value, **exponents)

    monkeypatch.setattr(equalize, "_scale", forgetful)
    with pytest.raises(GateError, match="the attention of layer 0"):
        built(traded(1024), tmp_path, target="cpu")
