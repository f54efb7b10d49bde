"""Converts a Mistral-native checkpoint to Hugging Face format."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from moeforge.export.config import read_architecture
from moeforge.export.errors import CheckpointError
from moeforge.export.layout import CONFIG, GENERATION_CONFIG, refuse_adapter
from moeforge.export.mistral.config import generation_config, model_config
from moeforge.export.mistral.layout import is_pickle, tokenizer_file, weight_files
from moeforge.export.mistral.output import write_json, write_weights
from moeforge.export.mistral.params import Params, read_params
from moeforge.export.mistral.tokenizer import write_tokenizer
from moeforge.export.mistral.weights import plan_weights

SIZE_BY_WIDTH = {4096: "7B", 6144: "22B"}


def convert(
    source: Path,
    destination: Path,
    *,
    model_size: Literal["7B", "22B"] | None = None,
    safe_serialization: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Fills the empty folder `destination`, which the caller discards on an error.

    `progress` is given the bytes of weights written so far, and their total.
    """
    refuse_adapter([file.name for file in source.glob("*")], source)
    params = read_params(source)
    config = model_config(params)
    read_architecture(config, params.file)  # refuses sizes that no model can have
    files = weight_files(source)
    if model_size:
        _check_model_size(model_size, params, files[0])
    weights = plan_weights(params, files)

    # Before the weights, so that a bad tokenizer fails in seconds.
    if tokenizer := tokenizer_file(source):
        write_tokenizer(tokenizer, destination)
    write_weights(weights, destination, safe_serialization, progress or (lambda done, total: None))
    dtype = str(weights[0].source.mapped.dtype).removeprefix("torch.")
    write_json(destination / CONFIG, config | {"dtype": dtype, "torch_dtype": dtype})
    write_json(destination / GENERATION_CONFIG, generation_config(params))


def _check_model_size(model_size: str, params: Params, weights: Path) -> None:
    """Safetensors tell nothing: models of both sizes were released in them."""
    cure = "Leave out --model-size: the layout is detected."
    if (size := SIZE_BY_WIDTH.get(params.hidden, model_size)) != model_size:
        raise CheckpointError(f"{params.file} has the width of the {size} models, not {model_size}. {cure}")
    if model_size == "22B" and is_pickle(weights):
        raise CheckpointError(f"{weights} is in the layout of the 7B models; 22B comes as safetensors. {cure}")
