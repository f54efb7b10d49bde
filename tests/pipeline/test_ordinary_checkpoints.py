"""Checkpoints as training tools leave them give the results of clean ones, or an error that names the cause."""

import json
import shutil

import numpy as np
import pytest
import torch

from moeforge.export.checkpoint import open_checkpoint
from moeforge.export.config import read_architecture
from moeforge.export.errors import CheckpointError
from moeforge.pipeline import build
from moeforge.runtime import Engine
from tests.export.mistral.native_folders import CHECKPOINTS, editing_tensors
from tests.tiny_models import FAMILIES, SIZES, VOCABULARY, random_tokens, reference_logits, save, tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def settings_of(family, **changes):
    return {"model_type": family, **SIZES, **FAMILIES[family], **changes}


def set_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def rename(folder, change):
    with editing_tensors(folder / "model.safetensors") as tensors:
        renamed = {change(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)


@pytest.fixture
def source(olmoe, tmp_path):
    return shutil.copytree(olmoe.source, tmp_path / "source")


def test_a_fine_tune_with_all_its_leftovers_and_yarn_added_gives_the_logits_of_transformers(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=1, max_position_embeddings=40, rope_scaling=dict(YARN))
    source = save(model, tmp_path / "source")
    set_config(source, pad_token_id=VOCABULARY)
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors |= {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    rename(source, lambda name: f"module._orig_mod.base_model.model.{name}")

    engine = Engine.load(build(source, output=tmp_path / "bundle", target="cpu", precision="fp32"))

    assert engine.context == 4 * 32
    tokens = random_tokens(engine.context)
    np.testing.assert_allclose(engine.logits(tokens), reference_logits(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "base_model.model.{}".format,
        "pretrained_model.{}".format,
        lambda name: name.replace("layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."),
        lambda name: name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_the_names_of_a_wrapped_model_are_read_as_the_bare_ones(wrap, olmoe, source):
    rename(source, wrap)
    found, expected = open_checkpoint(source).tensors, open_checkpoint(olmoe.source).tensors
    assert found.keys() == expected.keys()
    assert all(found[name].mapped.equal(expected[name].mapped) for name in expected)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("module.lm_head.weight", "are the same weight"),
        ("base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight", "belongs to a LoRA adapter"),
    ],
)
def test_a_wrapped_tensor_that_would_be_lost_is_refused(name, fault, source):
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors[name] = torch.ones(2)
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint(source)


@pytest.mark.parametrize("command", ["build", "export"])
def test_an_adapter_beside_the_weights_is_refused(command, source, moeforge, tmp_path):
    (source / "adapter_config.json").write_text("{}")
    result = moeforge(command, source, "--output", tmp_path / "output")
    assert (result.returncode, "adapter_config.json" in result.stderr) == (2, True)


def test_an_adapter_beside_native_weights_is_refused(moeforge, tmp_path):
    native = shutil.copytree(CHECKPOINTS / "moe", tmp_path / "native")
    (native / "lora.safetensors").touch()
    result = moeforge("convert", "--input-dir", native, "--output-dir", tmp_path / "output")
    assert (result.returncode, "lora.safetensors" in result.stderr) == (2, True)


@pytest.mark.parametrize(("stated", "context"), [(32, 128), (40, 128), (128, 128), (200, 200)])
@pytest.mark.parametrize("spelling", ["rope_type", "type"])
def test_yarn_extends_the_context_by_its_factor(stated, context, spelling):
    scaling = {spelling if key == "rope_type" else key: value for key, value in YARN.items()}
    settings = settings_of("qwen2_moe", max_position_embeddings=stated, rope_scaling=scaling)
    assert read_architecture(settings, "config.json").spec.max_positions == context


def test_yarn_added_to_a_config_of_transformers_5_keeps_the_models_rope_theta():
    old, new = (
        read_architecture(settings_of("qwen3_moe", rope_scaling=YARN, **rope), "config.json").spec
        for rope in ({"rope_theta": 1e6}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}})
    )
    assert new == old


@pytest.mark.parametrize("family", FAMILIES)
def test_any_number_in_quotes_is_refused_by_its_key(family):
    settings = settings_of(family, rope_theta=1e6, rms_norm_eps=1e-5, head_dim=16)
    for key, value in settings.items():
        if type(value) in (int, float):
            with pytest.raises(CheckpointError, match=f'config.json: {key} must be a number, not the text "{value}"'):
                read_architecture(settings | {key: str(value)}, "config.json")
    with pytest.raises(CheckpointError, match=r"rope_scaling\.attention_factor must be a number"):
        read_architecture(settings | {"rope_scaling": YARN | {"attention_factor": "1.0"}}, "config.json")


def test_text_that_only_looks_like_a_number_is_left_alone():
    labels = {"transformers_version": "5.0", "_name_or_path": "7", "trainer_version": "2024.8", "id2label": {"0": "1"}}
    clean, labelled = (read_architecture(settings_of("llama", **extra), "config.json") for extra in ({}, labels))
    assert labelled.spec == clean.spec
