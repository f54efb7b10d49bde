import subprocess
import sys

import pytest

from moeforge.export.mistral.layout import is_native, native_files

HUGGING_FACE = ["README.md", "config.json", "model-00001-of-00002.safetensors", "tokenizer.json"]
SHARDS = ["consolidated-00001-of-00002.safetensors", "consolidated-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (["config.json", "consolidated.00.pt", "consolidated.01.pt", "tokenizer.model"], []),
        (
            ["params.json", "consolidated.safetensors", "tokenizer.model.v3"],
            ["tokenizer.model", "consolidated.00.pth"],
        ),
        (
            ["params.json", *SHARDS, "consolidated.safetensors.index.json", "tekken.json"],
            ["tokenizer.model.v7"],
        ),
    ],
)
def test_only_one_form_of_each_thing_is_fetched(wanted, unwanted):
    assert native_files(iter(HUGGING_FACE + unwanted + wanted)) == wanted


@pytest.mark.parametrize("name", ["params.json", "consolidated.00.pt", "consolidated.safetensors", SHARDS[1]])
def test_parameters_or_native_weights_mark_a_folder_as_native(name, tmp_path):
    for other in [*HUGGING_FACE, "tokenizer.model"]:
        (tmp_path / other).touch()
    assert not is_native(tmp_path)
    (tmp_path / name).touch()
    assert is_native(tmp_path)


def test_a_folder_that_does_not_exist_is_not_native(tmp_path):
    assert not is_native(tmp_path / "absent")


def test_the_layout_and_the_config_import_nothing_heavy():
    code = "import sys, moeforge.export.mistral.layout, moeforge.export.mistral.config; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers"} & set(modules)
