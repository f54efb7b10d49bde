"""The ways that a checkpoint is laid out, and the ways that it is broken."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from moeforge.export.checkpoint import open_checkpoint
from moeforge.export.weights import find_weights
from moeforge.pipeline import build
from moeforge.runtime import Engine
from tests.tiny_models import random_tokens, reference_logits, save, tiny_model

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def as_pickle(model, folder):
    save(model, folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_saved_on_windows(model, folder):
    save(model, folder, max_shard_size="100KB")
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")


def as_hub_cache(model, folder):
    blobs = save(model, folder.parent / "blobs", max_shard_size="100KB")
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(file)


LAYOUTS = {
    "fused experts": ("olmoe", lambda model, folder: save(model, folder, save_original_format=False)),
    "granite under transformers' names": ("granitemoe", lambda m, folder: save(m, folder, save_original_format=False)),
    "a pickle": ("olmoe", as_pickle),
    "shards with byte-order marks and CRLF": ("mixtral", as_saved_on_windows),
    "links to shards": ("olmoe", as_hub_cache),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_model(layout, tmp_path):
    family, write = LAYOUTS[layout]
    model, source = tiny_model(family), tmp_path / "my modèle"
    write(model, source)
    engine = Engine.load(build(source, output=tmp_path / "bundle", target="cpu", precision="fp32"))
    tokens = random_tokens(12)
    np.testing.assert_allclose(engine.logits(tokens), reference_logits(model, tokens), atol=1e-3, rtol=0)


def test_separate_experts_are_laid_end_to_end_with_gate_rows_first(olmoe):
    checkpoint = open_checkpoint(olmoe.source)
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in checkpoint.tensors
    experts = {name: tensor for name, tensor in checkpoint.tensors.items() if "layers.0.mlp.experts" in name}
    shapes = {"layers.0.mlp.experts.gate_up_proj": (8, 64, 64), "layers.0.mlp.experts.down_proj": (8, 64, 32)}
    weights = find_weights(type(checkpoint)(checkpoint.folder, checkpoint.architecture, experts), shapes)
    for name, weight in weights.items():
        np.testing.assert_array_equal(weight.numpy(), olmoe.model.model.get_parameter(name))


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def edit_shard(folder, edit):
    shard = shard_of(folder, NORM)
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    edit(tensors)
    save_file(tensors, shard)
    return shard.name


def truncate(folder):
    shard = shard_of(folder, NORM)
    os.truncate(shard, shard.stat().st_size - 10)
    return shard.name


def remove_shard(folder):
    shard = shard_of(folder, NORM)
    shard.unlink()
    return shard.name


def point_outside(folder):
    shutil.copy(shard_of(folder, NORM), folder.parent / "outside.safetensors")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][NORM] = "../outside.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    return INDEX


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickle_code(folder):
    (folder / INDEX).unlink()
    torch.save({NORM: MakesAFolder(folder.parent / "out" / "ran")}, folder / "pytorch_model.bin")
    return "pytorch_model.bin"


def break_config(folder):
    (folder / "config.json").write_text('{"model_type": "olmoe",}')
    return "config.json"


def tie_a_distinct_head(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return shard_of(folder, "lm_head.weight").name


FAULTS = {
    "truncated or damaged": truncate,
    "is missing": remove_shard,
    "has shape [63]": lambda folder: edit_shard(folder, lambda t: t.update({NORM: torch.ones(63)})),
    "model.extra has no place": lambda folder: edit_shard(folder, lambda t: t.update({"model.extra": torch.ones(2)})),
    "calls for norm.weight": lambda folder: edit_shard(folder, lambda t: t.pop(NORM)) and folder.name,
    "holds NaN": lambda folder: edit_shard(folder, lambda t: t[NORM][5].fill_(torch.nan)),
    "Pre-quantised": lambda folder: edit_shard(folder, lambda t: t.update({NORM: t[NORM].to(torch.int8)})),
    "outside its folder": point_outside,
    "holds code": pickle_code,
    "not valid JSON": break_config,
    "differs from the embeddings": tie_a_distinct_head,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_checkpoint_is_refused_by_file_and_fault_and_leaves_nothing(fault, olmoe, moeforge, tmp_path):
    source = save(olmoe.model, tmp_path / "source", max_shard_size="100KB")
    file = FAULTS[fault](source)
    (tmp_path / "out").mkdir()

    result = moeforge("build", source, "--target", "cpu", "--output", tmp_path / "out" / "bundle")

    message = result.stderr.splitlines()[-1]
    assert result.returncode == 2
    assert fault in message
    assert file in message
    assert not list((tmp_path / "out").iterdir())
