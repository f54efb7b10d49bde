"""Llama: the plain dense decoder."""

from dataclasses import replace

from transformers import PreTrainedConfig

from moeforge.export.errors import CheckpointError
from moeforge.export.families.family import Family, plain_spec
from moeforge.export.spec import DecoderSpec, DenseSpec


def _spec(config: PreTrainedConfig) -> DecoderSpec:
    if config.mlp_bias:
        raise CheckpointError("mlp_bias true is not supported")
    return replace(
        plain_spec(config, DenseSpec(config.intermediate_size)),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


LLAMA = Family(_spec)
