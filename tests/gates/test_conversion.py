"""The gate on a Mistral conversion: its own forward pass is right, and it notices a converter that is not."""

import json
import shutil

import numpy as np
import pytest
import torch

from moeforge.export.checkpoint import open_checkpoint
from moeforge.export.mistral import convert as converter
from moeforge.export.mistral import weights
from moeforge.export.mistral.layout import params_file, weight_files
from moeforge.gates import mapped_matmul
from moeforge.gates.conversion import check_conversion
from moeforge.gates.native_model import NativeModel
from moeforge.pipeline.converting import ConversionError, convert, gate_conversion
from moeforge.runtime.progress import no_progress
from tests.export.mistral.native_folders import CHECKPOINTS, editing_tensors, set_params
from tests.export.mistral.test_tokenizer import DATA

NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.is_dir())
YARN = {"factor": 8, "original_max_position_embeddings": 256, "beta": 16, "alpha": 2}
LAYER = "model.layers.1"


def native_model(folder):
    return NativeModel(params_file(folder), weight_files(folder))


@pytest.fixture
def native(tmp_path):
    return lambda name: shutil.copytree(CHECKPOINTS / name, tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_the_native_forward_pass_gives_the_logits_of_mistral_inference(name, monkeypatch):
    monkeypatch.setattr(mapped_matmul, "BLOCK_WEIGHTS", 200)
    model, golden = native_model(CHECKPOINTS / name), np.load(CHECKPOINTS / name / "golden.npz")
    residual = model.embed(torch.from_numpy(golden["ids"][0]))
    for layer in range(model.layers):
        residual = residual + model.attention(layer, residual, torch.arange(len(residual)))
        residual = residual + model.feed_forward(layer, residual)
    np.testing.assert_allclose(model.logits(residual), golden["logits"][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_each_layout_passes(name, tmp_path):
    converted = convert(CHECKPOINTS / name, tmp_path / "converted", safe_serialization=name != "moe")
    assert check_conversion(native_model(CHECKPOINTS / name), open_checkpoint(converted), lambda *_: None).passed


@pytest.mark.parametrize(
    "params",
    [
        {"yarn": YARN},
        {"yarn": YARN | {"apply_scale": False}},
        {"sliding_window": None, "ragged_attention": [None, 5]},
        {"tied_embeddings": True},
    ],
    ids=str,
)
def test_each_kind_of_setting_passes_in_bfloat16_under_wrapped_names(params, native, tmp_path):
    folder = set_params(native("dense_window"), **params)
    with editing_tensors(folder / "consolidated.safetensors") as tensors:
        for name in list(tensors):
            tensor = tensors.pop(name)
            if name != "output.weight" or "tied_embeddings" not in params:
                tensors[f"module.{name}"] = tensor.bfloat16()
    assert (convert(folder, tmp_path / "converted") / "config.json").exists()


def swap(first, second):
    def edit(tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return edit


def roll(name):
    return lambda tensors: tensors.update({name: tensors[name].roll(1, 0)})


def spoil_last_row(name):
    return lambda tensors: tensors[name][-1].neg_()


def failure(folder, tmp_path, edit_weights=None, **config):
    converted = convert(folder, tmp_path / "converted")
    with editing_tensors(next(converted.glob("*.safetensors"))) as tensors:
        edit_weights and edit_weights(tensors)
    (converted / "config.json").write_text(json.dumps(json.loads((converted / "config.json").read_text()) | config))
    with pytest.raises(ConversionError) as error:
        gate_conversion(folder, converted, no_progress)
    return str(error.value)


EXPERT = f"{LAYER}.block_sparse_moe.experts"


@pytest.mark.parametrize(
    ("edit", "place"),
    [
        (spoil_last_row("model.embed_tokens.weight"), "embedding"),
        (roll(f"{LAYER}.self_attn.k_proj.weight"), "attention of layer 1"),
        (swap(f"{LAYER}.input_layernorm.weight", f"{LAYER}.post_attention_layernorm.weight"), "attention of layer 1"),
        (swap(f"{EXPERT}.2.w1.weight", f"{EXPERT}.2.w3.weight"), "experts of layer 1"),
        (swap(f"{EXPERT}.0.w2.weight", f"{EXPERT}.1.w2.weight"), "experts of layer 1"),
        (spoil_last_row(f"{EXPERT}.3.w1.weight"), "experts of layer 1"),
        (roll(f"{LAYER}.block_sparse_moe.gate.weight"), "experts of layer 1"),
        (spoil_last_row("lm_head.weight"), "output head"),
    ],
)
def test_a_wrong_weight_is_named_by_its_place(edit, place, tmp_path):
    assert place in failure(CHECKPOINTS / "moe", tmp_path, edit)


@pytest.mark.parametrize(
    ("params", "config", "place"),
    [
        (
            {},
            {"rope_theta": 1e4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
            "attention of layer 0",
        ),
        ({"yarn": YARN}, {"rope_scaling": None, "rope_parameters": None}, "attention of layer 0"),
        ({}, {"sliding_window": 4096}, "sliding windows"),
        ({}, {"rms_norm_eps": 0.1}, "attention of layer 0"),
        ({}, {"num_experts_per_tok": 1}, "experts of layer 0"),
    ],
)
def test_a_wrong_setting_fails(params, config, place, native, tmp_path):
    assert place in failure(set_params(native("moe"), **params), tmp_path, **config)


def test_a_router_that_ties_raises_no_alarm_and_its_experts_are_still_checked(native, tmp_path):
    folder = native("moe")
    with editing_tensors(folder / "consolidated.safetensors") as tensors:
        tensors["layers.1.feed_forward.gate.weight"].zero_()
    assert "expert 3 of layer 1" in failure(folder, tmp_path, spoil_last_row(f"{EXPERT}.3.w2.weight"))


def test_a_wrong_tokenizer_fails(native, tmp_path):
    folder = native("moe")
    shutil.copyfile(DATA / "tokenizer.model.v1", folder / "tokenizer.model")
    file = convert(folder, tmp_path / "converted") / "tokenizer.json"
    content = json.loads(file.read_bytes())
    del content["normalizer"]["normalizers"][0]  # the leading space
    file.write_text(json.dumps(content))
    with pytest.raises(ConversionError, match=r"other ids than tokenizer\.model"):
        gate_conversion(folder, file.parent, no_progress)


@pytest.mark.parametrize("command", ["convert", "build"])
def test_a_converter_that_forgets_to_permute_publishes_nothing_and_exits_1(command, moeforge, monkeypatch, tmp_path):
    def unpermuted(*arguments):
        return [weights.Weight(each.name, each.source, each.rows) for each in weights.plan_weights(*arguments)]

    monkeypatch.setattr(converter, "plan_weights", unpermuted)
    source, output = CHECKPOINTS / "moe", tmp_path / "output"
    flags = {
        "convert": ["--input-dir", source, "--output-dir", output],
        "build": [source, "--output", output, "--target", "cpu", "--precision", "fp32"],
    }
    result = moeforge(command, *flags[command])
    assert (result.returncode, output.exists()) == (1, False)
    assert "attention of layer 0 is off" in result.stderr
