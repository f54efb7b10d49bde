"""The tiny native checkpoints, and ways to alter a copy of one."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load, save_file

CHECKPOINTS = Path(__file__).parents[2] / "data" / "mistral"
INDEX = "consolidated.safetensors.index.json"


def set_params(folder, **changes):
    file = folder / "params.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@contextmanager
def editing_tensors(file):
    safe = file.suffix == ".safetensors"
    tensors = load(file.read_bytes()) if safe else torch.load(file, weights_only=True)
    yield tensors
    (save_file if safe else torch.save)(tensors, file)


def split_into_three_shards(folder):
    whole = folder / "consolidated.safetensors"
    tensors = load(whole.read_bytes())
    whole.unlink()
    files = {name: f"consolidated-{i % 3 + 1:05d}-of-00003.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder
