import numpy as np
import pytest

from moeforge.pipeline import build
from moeforge.runtime import Engine
from tests.bundles import forced_logits, operators
from tests.tiny_models import kl, random_tokens, reference_logits, save, tiny_model

UNFUSED = {"TopKRoute", "Experts", "KVCacheUpdate", "CachedAttention", "RotaryEmbedding"}
OLMOE_SETTINGS = [{"norm_topk_prob": False}, {"norm_topk_prob": True}, {"clip_qkv": 0.8}]


def built(model, folder, precision):
    bundle = build(save(model, folder / "source"), output=folder / "bundle", target="cpu", precision=precision)
    return Engine.load(bundle), operators(graph) if (graph := bundle / "model.onnx").exists() else None


@pytest.mark.parametrize("settings", OLMOE_SETTINGS, ids=str)
def test_float32_olmoe_matches_transformers_on_fused_kernels(settings, tmp_path):
    model, tokens = tiny_model("olmoe", **settings), random_tokens(100)
    engine, used = built(model, tmp_path, "fp32")

    (logits,) = forced_logits(engine, [tokens], prefilled=50)

    np.testing.assert_allclose(logits, reference_logits(model, tokens), atol=1e-3, rtol=0)
    assert (used["MoE"], used["GroupQueryAttention"], used["SkipSimplifiedLayerNormalization"]) == (2, 2, 4)
    assert not UNFUSED & used.keys()


@pytest.mark.parametrize("settings", OLMOE_SETTINGS, ids=str)
def test_int8_olmoe_matches_transformers_on_our_kernels(settings, tmp_path):
    model, tokens = tiny_model("olmoe", **settings), random_tokens(200)
    engine, _ = built(model, tmp_path, "int8")

    (logits,) = forced_logits(engine, [tokens], prefilled=100)

    # The same weights with the setting reversed show that the bound can tell the two apart.
    reversed_settings = {name: None if name == "clip_qkv" else not value for name, value in settings.items()}
    other = reference_logits(tiny_model("olmoe", **reversed_settings), tokens)
    divergence = kl(reference_logits(model, tokens), logits)
    assert divergence.mean() < 0.01 < kl(other, logits).mean()
    assert np.median(divergence) < 0.002  # the mean is mostly the few tokens whose router flipped at a near-tie
    assert engine.bundle.manifest.plan.backend == "cpu-kernels"


def test_a_head_of_8_keeps_rope_outside_the_fused_attention(tmp_path):
    model, tokens = tiny_model("mixtral", head_dim=8, sliding_window=7), random_tokens(30)
    engine, used = built(model, tmp_path, "fp32")
    np.testing.assert_allclose(forced_logits(engine, [tokens], 9)[0], reference_logits(model, tokens), atol=1e-3)
    assert (used["GroupQueryAttention"], used["RotaryEmbedding"]) == (2, 4)


def test_shapes_that_the_kernels_refuse_keep_standard_operators_and_the_build_says_so(tmp_path):
    model, tokens = tiny_model("mixtral", hidden_size=40, intermediate_size=24), random_tokens(30)
    engine, used = built(model, tmp_path, "int8")

    np.testing.assert_allclose(forced_logits(engine, [tokens], 9)[0], reference_logits(model, tokens), atol=1e-3)
    assert (used["CachedAttention"], used["MoE"]) == (2, 2)
    notes = " ".join(engine.bundle.manifest.plan.notes)
    assert all(part in notes for part in ("Attention is not fused", "weights stay in float32"))


def test_tied_embeddings_are_stored_once(tmp_path):
    sizes = {}
    for tied in (True, False):
        engine, _ = built(
            tiny_model("granitemoe", vocab_size=8192, tie_word_embeddings=tied), tmp_path / str(tied), "int8"
        )
        sizes[tied] = engine.bundle.size
    assert sizes[False] - sizes[True] == pytest.approx(8192 * 64 * (1 + 2 / 64), rel=0.02)
