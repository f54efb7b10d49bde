"""Each family and setting against transformers, through the whole pipeline."""

import numpy as np
import pytest
import torch

from moeforge.export.config import read_architecture
from moeforge.export.errors import CheckpointError
from moeforge.pipeline import build, gate
from moeforge.runtime import Engine
from tests.bundles import forced_logits
from tests.tiny_models import FAMILIES, SIZES, random_tokens, reference_logits, save, tiny_model


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = rope("yarn", factor=20.0, original_max_position_embeddings=32)
SLIDING = {"use_sliding_window": True, "sliding_window": 9}

CASES = {
    "olmoe with biases and clipping": ("olmoe", {"attention_bias": True, "clip_qkv": 1.0, "norm_topk_prob": True}),
    "granite": ("granitemoe", {}),
    "granite, untied with biases": ("granitemoe", {"tie_word_embeddings": False, "attention_bias": True}),
    "mixtral": ("mixtral", {}),
    "mixtral with a window and yarn": ("mixtral", {"sliding_window": 9, "head_dim": 32, **YARN}),
    "qwen2": ("qwen2_moe", {}),
    "qwen2 with kinds of layer that recur": ("qwen2_moe", {"num_hidden_layers": 5, "mlp_only_layers": [0, 3]}),
    "qwen2 with a dense and a sliding layer": ("qwen2_moe", {"mlp_only_layers": [1], "qkv_bias": False, **SLIDING}),
    "qwen3": ("qwen3_moe", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3 with a window, half dense": ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False, **SLIDING}),
    "mistral with linear rope": ("mistral", rope("linear", factor=4.0)),
    "ministral": ("ministral", {}),
    "llama with llama3 rope and biases": ("llama", {"attention_bias": True, "tie_word_embeddings": True, **LLAMA3}),
}


def assert_matches_transformers(model, folder):
    engine = Engine.load(
        build(save(model, folder / "source"), output=folder / "bundle", target="cpu", precision="fp32")
    )
    tokens = random_tokens(70)
    expected = reference_logits(model, tokens)
    np.testing.assert_allclose(engine.logits(tokens), expected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(forced_logits(engine, [tokens], prefilled=5)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_cached_decode_match_transformers(case, tmp_path):
    family, settings = CASES[case]
    assert_matches_transformers(tiny_model(family, **settings), tmp_path)


def test_an_expert_that_never_fires_does_no_harm_and_is_reported(tmp_path):
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        # Expert 0 scores 0, and one of each opposed pair scores more.
        router = layer.mlp.gate.weight
        router[0], router[2], router[4] = 0, -router[1], -router[3]
    assert_matches_transformers(model, tmp_path)
    assert gate(tmp_path / "bundle").unreached_experts == {0: [0], 1: [0]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_checkpoints_are_read_exactly(dtype, tmp_path):
    source = save(tiny_model("olmoe").to(dtype), tmp_path / "source")
    model = tiny_model("olmoe")
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    engine = Engine.load(build(source, output=tmp_path / "bundle", target="cpu", precision="fp32"))
    tokens = random_tokens(20)
    np.testing.assert_allclose(engine.logits(tokens), reference_logits(model, tokens), atol=1e-3, rtol=0)


def settings_of(family, **changes):
    return {"model_type": family} | SIZES | FAMILIES.get(family, {}) | changes


def test_both_spellings_of_the_rope_settings_give_one_spec():
    old = settings_of("llama", rope_theta=5000.0, rope_scaling={"type": "linear", "factor": 4.0})
    new = settings_of("llama", **rope("linear", factor=4.0))
    plain = settings_of("llama", **rope("default"))
    old, new, plain = (read_architecture(settings, "config.json").spec for settings in (old, new, plain))
    assert old == new != plain


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (settings_of("deepseek_v3"), 'model type "deepseek_v3"'),
        (settings_of("olmoe", hidden_act="gelu"), 'hidden_act "gelu"'),
        (settings_of("olmoe", **rope("dynamic", factor=2.0)), 'rope type "dynamic"'),
        (settings_of("llama", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (settings_of("llama", mlp_bias=True), "mlp_bias"),
        (settings_of("mixtral", quantization_config={"quant_method": "gptq"}), "pre-quantised"),
        (settings_of("ministral", layer_types=["full_attention", "chunked_attention"]), "chunked_attention"),
        (settings_of("mixtral", num_experts_per_tok=9), "num_experts_per_tok"),
        (settings_of("mixtral", num_key_value_heads=3), "num_key_value_heads"),
        (settings_of("mixtral", hidden_size="wide"), "hidden_size"),
        (settings_of("mixtral", num_hidden_layers=10**9), "num_hidden_layers"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(settings, named):
    with pytest.raises(CheckpointError, match=f"^config.json: .*{named}"):
        read_architecture(settings, "config.json")
