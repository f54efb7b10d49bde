import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

from moeforge.export.mistral import output
from moeforge.export.mistral.config import hugging_face_config
from tests.export.mistral.native_folders import (
    CHECKPOINTS,
    editing_tensors,
    set_params,
    split_into_three_shards,
)

NAMES = ["moe", "moe_pth", "moe_hub", "moe_stacked", "dense_window", "dense_headdim"]
TOLERANCE = 1e-4


def logits(folder, ids):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.as_tensor(np.atleast_2d(ids))).logits.numpy()


def golden_error(folder, name):
    golden = np.load(CHECKPOINTS / name / "golden.npz")
    return np.abs(logits(folder, golden["ids"]) - golden["logits"]).max()


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("name", NAMES)
def test_transformers_gives_the_logits_of_mistral_inference(name, converted):
    assert golden_error(converted(CHECKPOINTS / name), name) < TOLERANCE


def test_a_wrong_rope_base_would_be_noticed(native, converted):
    assert golden_error(converted(set_params(native("moe_pth"), rope_theta=1e4)), "moe_pth") > 0.1


def test_sharded_safetensors_convert(native, converted):
    assert golden_error(converted(split_into_three_shards(native("moe"))), "moe") < TOLERANCE


def test_hugging_face_files_beside_the_native_ones_are_ignored(native, converted):
    source = native("moe")
    (source / "model-00001-of-00001.safetensors").write_text("never opened")
    (source / "config.json").write_text("never opened")
    assert golden_error(converted(source), "moe") < TOLERANCE


@pytest.mark.parametrize(
    ("safe", "pattern", "index_name"),
    [
        (True, "model-*-of-*.safetensors", "model.safetensors.index.json"),
        (False, "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    ],
)
def test_shards_are_bounded_indexed_and_reported(safe, pattern, index_name, converted, monkeypatch):
    monkeypatch.setattr(output, "SHARD_BYTES", 50_000)
    reports = []
    folder = converted(CHECKPOINTS / "moe_hub", safe_serialization=safe, progress=lambda *r: reports.append(r))

    shards = {file.name: (load_file if safe else torch.load)(file) for file in sorted(folder.glob(pattern))}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(sizes) > 1
    assert max(sizes) <= 50_000
    assert json.loads((folder / index_name).read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    assert reports == [(done, sum(sizes)) for done in np.cumsum([0, *sizes])]
    assert golden_error(folder, "moe_hub") < TOLERANCE


def test_a_pickled_expert_does_not_drag_its_whole_stack_along(converted):
    (file,) = converted(CHECKPOINTS / "moe_hub", safe_serialization=False).glob("*.bin")
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in torch.load(file).values())


def test_stacked_experts_get_the_names_and_values_of_the_mixtral_release(converted):
    separate = load_file(CHECKPOINTS / "moe" / "consolidated.safetensors")
    tensors = stored(converted(CHECKPOINTS / "moe_stacked"))
    for matrix in ("w1", "w2", "w3"):
        assert torch.equal(
            tensors[f"model.layers.3.block_sparse_moe.experts.5.{matrix}.weight"],
            separate[f"layers.3.feed_forward.experts.5.{matrix}.weight"],
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_dtype_of_the_source_is_kept(dtype, native, converted):
    source = native("dense_window")
    with editing_tensors(source / "consolidated.safetensors") as tensors:
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
    folder = converted(source)
    assert {tensor.dtype for tensor in stored(folder).values()} == {dtype}
    assert getattr(torch, json.loads((folder / "config.json").read_text())["dtype"]) == dtype


def test_the_written_configs_agree_with_the_preview(converted):
    folder = converted(CHECKPOINTS / "moe")
    dtypes = {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert json.loads((folder / "config.json").read_text()) == hugging_face_config(CHECKPOINTS / "moe") | dtypes
    generation = GenerationConfig.from_pretrained(folder)
    assert (generation.bos_token_id, generation.eos_token_id) == (1, 2)


def test_shards_are_as_readable_as_the_other_files(converted):
    assert len({file.stat().st_mode for file in converted(CHECKPOINTS / "moe").iterdir()}) == 1


@pytest.mark.parametrize("keeps_output", [True, False])
def test_tied_embeddings_act_as_an_output_equal_to_them(keeps_output, native, converted):
    source = native("moe_pth")
    with editing_tensors(source / "consolidated.00.pth") as tensors:
        tensors["output.weight"] = tensors["tok_embeddings.weight"]
    untied = converted(source)
    if not keeps_output:
        with editing_tensors(source / "consolidated.00.pth") as tensors:
            del tensors["output.weight"]
    tied = converted(set_params(source, tied_embeddings=True))
    assert "lm_head.weight" not in stored(tied)
    np.testing.assert_allclose(logits(tied, range(20)), logits(untied, range(20)), rtol=0, atol=TOLERANCE)


def test_a_list_of_windows_applies_each_to_its_own_layer(native, converted):
    source = native("dense_window")
    # With the second layer's attention silenced, only the first layer's window can show.
    with editing_tensors(source / "consolidated.safetensors") as tensors:
        tensors["layers.1.attention.wo.weight"].zero_()

    def with_window(window):
        return logits(converted(set_params(source, sliding_window=window)), range(40))

    sliding, full = with_window(8), with_window(None)
    assert np.abs(sliding - full).max() > 0.1
    np.testing.assert_allclose(with_window([8, None]), sliding, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(with_window([None, 8]), full, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("name", "size"), [("moe_stacked", "7B"), ("moe_pth", "7B"), ("moe", "7B"), ("moe", "22B")])
def test_a_model_size_that_fits_changes_nothing(name, size, converted):
    def contents(**options):
        return {file.name: file.read_bytes() for file in converted(CHECKPOINTS / name, **options).iterdir()}

    assert contents(model_size=size) == contents()
