"""Reads files of tensors, safetensors or pickled, without loading them into memory."""

import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from moeforge.export.errors import CheckpointError

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# What torch.compile, DDP, FSDP, activation checkpointing, PEFT and TRL add to the names of the model that they wrap.
WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model|base_layer"
    r"|pretrained_model)\."
)
VALUE_HEAD = "v_head."  # of reinforcement learning; it takes no part in the logits


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that stays on disk until it is read."""

    name: str
    file: Path
    mapped: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mapped.shape)

    def expect_shape(self, *shape: int) -> None:
        if self.shape != shape:
            raise CheckpointError(
                f"{self.file}: {self.name} has shape {list(self.shape)}, but the config implies "
                f"{list(shape)}. Check that the config and the weights belong together."
            )

    def read(self, index: int | slice = slice(None)) -> torch.Tensor:
        """A read-only view of the tensor, or of a part along its first axis, checked to be finite."""
        part = self.mapped[index]
        # The extremes show any NaN or infinity, without the full-size mask that isfinite would allocate.
        if not all(extreme.isfinite() for extreme in part.aminmax()):
            raise CheckpointError(
                f"{self.file}: {self.name} holds NaN or infinite values. Get a sound copy of the checkpoint."
            )
        return part


def open_tensor_file(file: Path) -> dict[str, StoredTensor]:
    """Maps a file into memory, and gives its tensors by their names in the bare model. Never runs code from it."""
    if not file.is_file():
        raise CheckpointError(f"{file} is missing. Download or copy the checkpoint again.")
    try:
        tensors = load_file(file) if file.suffix == ".safetensors" else _load_pickle(file)
    except (SafetensorError, RuntimeError, OSError) as error:
        raise CheckpointError(
            f"{file} is truncated or damaged ({str(error).partition('. ')[0]}). Download or copy it again."
        ) from error
    stored: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        if (bare := WRAPPERS.sub("", name)).startswith(VALUE_HEAD):
            continue
        if ".lora_" in name:
            raise CheckpointError(
                f"{file}: {name} belongs to a LoRA adapter, which is not supported. Merge it into its base model first."
            )
        if bare in stored:
            raise CheckpointError(f"{file}: {name} and {stored[bare].name} are the same weight. Keep one of them.")
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{file}: {name} is stored as {tensor.dtype}. Pre-quantised checkpoints are not supported: "
                "use the float32, bfloat16 or float16 release."
            )
        stored[bare] = StoredTensor(name, file, tensor)
    return stored


def open_tensor_files(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Maps the shards of one checkpoint, in which each tensor must appear once."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in open_tensor_file(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(
                    f"{file}: {name} is also in {tensors[name].file.name}. Download or copy the checkpoint again."
                )
    return tensors


def _load_pickle(file: Path) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{file} is a pickle that holds code or objects other than tensors, so it was not loaded. "
            "Use a safetensors copy of the checkpoint."
        ) from error
    if not isinstance(content, dict) or not all(isinstance(v, torch.Tensor) for v in content.values()):
        raise CheckpointError(f"{file} does not hold named tensors. Save the model's state_dict alone.")
    return {name: tensor.detach() for name, tensor in content.items()}
