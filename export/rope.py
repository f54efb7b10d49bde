"""Rotary position embeddings: frequencies from a config, and the tables that the graph reads."""

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from moeforge.export.errors import CheckpointError
from moeforge.export.spec import Rope

# The other types change their frequencies with the length of the input, which a cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_rope(config: PreTrainedConfig, head_size: int) -> Rope:
    parameters = config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type not in ROPE_TYPES:
        raise CheckpointError(f'rope type "{rope_type}" is not supported (supported: {", ".join(ROPE_TYPES)})')
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError("partial_rotary_factor other than 1 is not supported")
    if not parameters["rope_theta"] > 0:
        raise CheckpointError(f"rope_theta must be positive, not {parameters['rope_theta']}")

    if rope_type == "default":
        frequencies, amplitude = (
            1 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size),
            1.0,
        )
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config)
    return Rope(tuple(frequencies.tolist()), amplitude)


def max_positions(config: PreTrainedConfig) -> int:
    """YaRN extends the context by its factor, whether or not max_position_embeddings was raised to say so."""
    parameters, stated = config.rope_parameters, int(config.max_position_embeddings)
    if parameters["rope_type"] != "yarn" or parameters.get("factor") is None:
        return stated
    return max(stated, int(parameters["factor"] * parameters["original_max_position_embeddings"]))


def rope_tables(rope: Rope, positions: int) -> tuple[torch.Tensor, torch.Tensor]:
    """cos and sin, each [positions, head size / 2]."""
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(rope.frequencies))
    return angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
