import json
import math
import os

import pytest
import torch

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.convert import convert
from tests.export.mistral.native_folders import (
    CHECKPOINTS,
    INDEX,
    editing_tensors,
    set_params,
    split_into_three_shards,
)

SINGLE = "consolidated.safetensors"


@pytest.fixture
def refusal(converted):
    def message(source, **options):
        with pytest.raises(CheckpointError) as caught:
            converted(source, **options)
        return str(caught.value)

    return message


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize(
    ("name", "file"), [("moe", SINGLE), ("moe_pth", "consolidated.00.pth"), ("moe_hub", "consolidated.03.pt")]
)
def test_a_truncated_file_is_named(name, file, kept, native, refusal):
    file = native(name) / file
    os.truncate(file, int(file.stat().st_size * kept))
    assert f"{file} is truncated" in refusal(file.parent)


@pytest.mark.parametrize("file", ["consolidated.00.pt", "consolidated.04.pt", "consolidated.07.pt"])
def test_a_missing_pickled_shard_is_named(file, native, refusal):
    source = native("moe_hub")
    (source / file).unlink()
    message = refusal(source)
    assert file in message
    assert "missing" in message


@pytest.mark.parametrize("file", ["consolidated-00003-of-00003.safetensors", INDEX])
def test_a_missing_safetensors_shard_or_index_is_named(file, native, refusal):
    source = split_into_three_shards(native("moe"))
    (source / file).unlink()
    assert f"{source / file} is missing" in refusal(source)


@pytest.mark.parametrize(("file", "fault"), [(SINGLE, "no Mistral-native weights"), ("params.json", "no params.json")])
def test_a_folder_without_weights_or_parameters_is_refused(file, fault, native, refusal):
    source = native("moe")
    (source / file).unlink()
    assert f"{source} holds {fault}" in refusal(source)


def test_an_index_may_not_point_outside_its_folder(native, refusal):
    native("dense_window")
    source = split_into_three_shards(native("moe"))
    (source / INDEX).write_text(json.dumps({"weight_map": {"norm.weight": f"../dense_window/{SINGLE}"}}))
    assert f'{INDEX} points to "../dense_window/{SINGLE}", outside its folder' in refusal(source)


def test_a_pickle_that_holds_code_is_refused_and_not_run(native, refusal, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = native("moe_pth")
    torch.save({"norm.weight": MakesAFolder()}, source / "consolidated.00.pth")
    assert "consolidated.00.pth is a pickle that holds code" in refusal(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        (
            "layers.1.attention.wk.weight",
            torch.ones(32, 32),
            "has shape [32, 32], but the config implies [16, 32]",
        ),
        ("layers.1.attention.wq.bias", torch.ones(32), "is an extra tensor"),
        ("layers.1.feed_forward.experts.8.w1.weight", torch.ones(24, 32), "is an extra tensor"),
        ("layers.1.attention.wq.lora_A.weight", torch.ones(4, 32), "belongs to a LoRA adapter"),
        ("output.weight", torch.ones(128, 32).to(torch.float8_e4m3fn), "is stored as torch.float8_e4m3fn"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named_before_anything_is_written(name, tensor, fault, native, refusal):
    source = native("moe")
    with editing_tensors(source / SINGLE) as tensors:
        tensors[name] = tensor
    assert f"{source / SINGLE}: {name} {fault}" in refusal(source)
    assert not list(source.parent.glob("converted-*/*"))


def test_a_missing_tensor_is_named(native, refusal):
    source, name = native("moe"), "layers.6.feed_forward.experts.2.w3.weight"
    with editing_tensors(source / SINGLE) as tensors:
        del tensors[name]
    assert f"{source / SINGLE}: the tensor {name} is missing" in refusal(source)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["layers.0.block_sparse_moe.w2", "output.weight"])
def test_one_value_that_is_not_finite_is_found(name, value, native, refusal):
    file = native("moe_hub") / "consolidated.00.pt"
    with editing_tensors(file) as tensors:
        tensors[name][-1, 7] = value
    assert f"{file}: {name} holds NaN or infinite values" in refusal(file.parent)


def test_shards_from_two_checkpoints_are_refused(native, refusal):
    file = native("moe_hub") / "consolidated.05.pt"
    with editing_tensors(file) as tensors:
        tensors["norm.weight"] *= 2
    assert f"{file}: norm.weight should repeat norm.weight of consolidated.00.pt" in refusal(file.parent)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"tied_embeddings": True}, "output.weight should repeat tok_embeddings.weight"),
        ({"n_layers": 7}, "is an extra tensor"),
        ({"n_layers": 9}, "layers.8.attention_norm.weight is missing"),
        ({"n_kv_heads": 3}, "params.json: num_attention_heads must be a multiple"),
        ({"moe": {"num_experts": 8, "num_experts_per_tok": 9}}, "params.json: num_experts_per_tok must be"),
    ],
)
def test_parameters_that_do_not_fit_the_weights_are_refused(changes, fault, native, refusal):
    assert fault in refusal(set_params(native("moe"), **changes))


@pytest.mark.parametrize(
    ("name", "width", "size", "fault"),
    [
        ("moe_pth", 32, "22B", "consolidated.00.pth is in the layout of the 7B models"),
        ("moe", 4096, "22B", "params.json has the width of the 7B models"),
        ("moe", 6144, "7B", "params.json has the width of the 22B models"),
    ],
)
def test_a_model_size_that_contradicts_the_checkpoint_is_refused(name, width, size, fault, native, refusal):
    assert fault in refusal(set_params(native(name), dim=width), model_size=size)


@pytest.mark.parametrize("safe", [True, False])
def test_a_shard_that_cannot_be_written_is_named(safe, tmp_path):
    with pytest.raises(CheckpointError, match=r"00001-of-00001\.\w+ could not be written"):
        convert(CHECKPOINTS / "moe", tmp_path / "absent", safe_serialization=safe)
