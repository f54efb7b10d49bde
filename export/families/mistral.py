"""Mixtral, and its dense relatives Mistral and Ministral."""

from transformers import PreTrainedConfig

from moeforge.export.families.family import Family, plain_spec, windows_by_layer_type
from moeforge.export.spec import DecoderSpec, DenseSpec, SparseSpec


def mixtral_experts(config: PreTrainedConfig) -> SparseSpec:
    return SparseSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        renormalize=True,
    )


def _mixtral(config: PreTrainedConfig) -> DecoderSpec:
    return plain_spec(config, mixtral_experts(config), config.sliding_window)


def _mistral(config: PreTrainedConfig) -> DecoderSpec:
    return plain_spec(config, DenseSpec(config.intermediate_size), config.sliding_window)


def _ministral(config: PreTrainedConfig) -> DecoderSpec:
    return plain_spec(config, DenseSpec(config.intermediate_size), windows_by_layer_type(config))


MIXTRAL = Family(_mixtral, renames={"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"})
MISTRAL = Family(_mistral)
MINISTRAL = Family(_ministral)
