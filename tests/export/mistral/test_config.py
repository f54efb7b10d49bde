import json
import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, MixtralConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.config import hugging_face_config
from tests.export.mistral.native_folders import CHECKPOINTS, set_params

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
YARN = {"factor": 4, "original_max_position_embeddings": 64, "beta": 16, "alpha": 2}


@pytest.fixture(scope="module")
def config_with(tmp_path_factory):
    """The config of a dense model with changed parameters, from a folder that has no weights."""
    folder = tmp_path_factory.mktemp("params")

    def config(**changes):
        shutil.copyfile(CHECKPOINTS / "dense_headdim" / "params.json", folder / "params.json")
        return hugging_face_config(set_params(folder, **changes))

    return config


def test_both_spellings_of_the_parameters_give_one_config():
    native, *others = (hugging_face_config(CHECKPOINTS / name) for name in ("moe_pth", "moe_stacked", "moe_hub"))
    assert others == [native, native]


def test_a_config_saved_by_transformers_keeps_its_values(tmp_path):
    original = MixtralConfig(head_dim=96, eos_token_id=[2, 7], rope_parameters={"rope_theta": 5e5})
    original.save_pretrained(tmp_path)
    config = hugging_face_config(tmp_path)
    assert config.pop("rope_theta") == 5e5
    assert config.pop("architectures") == ["MixtralForCausalLM"]
    assert config.items() <= json.loads((tmp_path / "config.json").read_text()).items()


@pytest.mark.parametrize(("window", "theta"), [(None, 1e6), (4096, 1e4)])
def test_a_missing_rope_base_follows_the_window(window, theta, config_with):
    config = config_with(rope_theta=None, sliding_window=window)
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == theta


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({}, None),
        ({"sliding_window": "512"}, 512),
        ({"_sliding_window": 512}, 512),
        ({"sliding_window": 512}, 512),
    ],
)
def test_transformers_reads_each_way_of_stating_a_window(changes, window, config_with):
    assert AutoConfig.for_model(**config_with(**changes)).sliding_window == window


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    slides=st.lists(st.booleans(), min_size=1, max_size=4),
    repeats=st.integers(1, 3),
    size=st.integers(1, 9999),
)
def test_a_list_of_windows_repeats_over_the_layers(slides, repeats, size, config_with):
    pattern, layers = [size if slide else None for slide in slides], len(slides) * repeats
    config = AutoConfig.for_model(**config_with(sliding_window=pattern, n_layers=layers))
    types = config.layer_types if config.model_type == "ministral" else ["sliding_attention"] * layers
    assert [config.sliding_window if kind == "sliding_attention" else None for kind in types] == pattern * repeats


@pytest.mark.parametrize(("apply_scale", "amplitude"), [(None, 1 + 0.1 * math.log(4)), (False, 1)])
def test_yarn_reaches_transformers(apply_scale, amplitude, config_with):
    written = config_with(yarn=YARN | {"apply_scale": apply_scale}, max_position_embeddings=256)
    assert written["rope_parameters"] == written["rope_scaling"] | {"rope_theta": 1e6}

    config = AutoConfig.for_model(**written)
    frequencies, actual_amplitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    assert (config.rope_parameters["beta_fast"], config.rope_parameters["beta_slow"]) == (16, 2)
    assert frequencies[-1].item() == pytest.approx(1e6 ** (-14 / 16) / 4)
    assert actual_amplitude == pytest.approx(amplitude)


def test_the_context_is_the_one_that_the_parameters_state(config_with):
    assert config_with(max_seq_len=100)["max_position_embeddings"] == 100
    assert config_with(max_seq_len=100, max_position_embeddings=200)["max_position_embeddings"] == 200


def test_null_settings_of_other_models_are_harmless(config_with):
    assert config_with(kv_lora_rank=None, moe=None, lora=None, llama_4_scaling=None, yarn=None) == config_with()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"kv_lora_rank": 512, "moe": EXPERTS}, '"kv_lora_rank" marks latent attention (Mistral Large 3'),
        ({"moe": EXPERTS | {"num_shared_experts": 1}}, '"moe.num_shared_experts" marks shared experts'),
        ({"moe": EXPERTS | {"routed_scale": 2.5}}, '"moe.routed_scale" is not a supported setting'),
        ({"vision_encoder": {"patch_size": 16}}, '"vision_encoder" marks a vision'),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, '"quantization" marks a pre-quantised'),
        ({"llama_4_scaling": {"beta": 0.1}}, '"llama_4_scaling" is not a supported setting'),
        ({"yarn": YARN | {"gamma": 1}}, '"yarn.gamma" is not a supported setting'),
        ({"rope_parameters": {"rope_type": "longrope"}}, '"rope_parameters.rope_type" is "longrope"'),
        ({"model_type": "mamba"}, '"model_type" is "mamba"'),
        ({"activation": "gelu"}, '"activation" is "gelu"'),
        ({"sliding_window": [8, 16]}, '"sliding_window" has several sizes'),
        ({"sliding_window": [8, None, 8]}, '"sliding_window" has 3 entries'),
        ({"sliding_window": [8, None], "moe": EXPERTS}, '"sliding_window" differs between layers'),
        ({"sliding_window": "wide"}, '"sliding_window" must hold positive integers'),
        ({"hidden_size": 81}, '"hidden_size" contradicts "dim"'),
        ({"dim": None}, '"dim" is missing'),
        ({"n_heads": 0}, '"n_heads" must be a positive integer, not 0'),
        ({"n_layers": "2"}, '"n_layers" must be a positive integer, not "2"'),
        ({"norm_eps": math.nan}, '"norm_eps" must be a positive number, not NaN'),
        ({"tied_embeddings": "false"}, '"tied_embeddings" must be true or false'),
        ({"moe": 8}, '"moe" must be an object'),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(changes, fault, config_with):
    with pytest.raises(CheckpointError) as caught:
        config_with(**changes)
    assert f"params.json: {fault}" in str(caught.value)


def test_a_lora_section_left_over_from_a_merge_changes_nothing(config_with):
    assert config_with(lora={"rank": 8, "scaling": 2}) == config_with(lora=None)


@pytest.mark.parametrize("window", [7, [None, 7]])
def test_ragged_attention_is_the_sliding_window(window, config_with):
    old = config_with(ragged_attention=window, sliding_window=None)
    assert old["sliding_window"] == 7
    assert old == config_with(ragged_attention=None, sliding_window=window)
