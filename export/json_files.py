"""Reads the JSON files of a checkpoint: configs, parameters and shard indexes."""

import json
from pathlib import Path
from typing import Any

from moeforge.export.errors import CheckpointError


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError as error:
        raise CheckpointError(f"{file} is missing. Download or copy the checkpoint again.") from error
    except ValueError as error:
        raise CheckpointError(f"{file} is not valid JSON ({error}). Repair or replace it.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} must hold a JSON object. Repair or replace it.")
    return content


def shard_names(index: Path) -> list[str]:
    """The files that a shard index lists, all of them in the index's own folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f'{index} has no "weight_map". Download or copy the checkpoint again.')
    for name in weight_map.values():
        # Judged by name, not by resolved path: the files of a Hub cache are links that leave the folder.
        if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
            raise CheckpointError(
                f'{index} points to "{name}", outside its folder. Shards must lie beside their index.'
            )
    return sorted(set(weight_map.values()))
