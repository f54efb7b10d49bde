"""Granite-MoE: Mixtral's block with four constant multipliers."""

from dataclasses import replace

from transformers import PreTrainedConfig

from moeforge.export.families.family import Family, plain_spec
from moeforge.export.families.mistral import mixtral_experts
from moeforge.export.spec import DecoderSpec


def _spec(config: PreTrainedConfig) -> DecoderSpec:
    return replace(
        plain_spec(config, mixtral_experts(config)),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        attention_scale=config.attention_multiplier,
        embedding_multiplier=config.embedding_multiplier,
        residual_multiplier=config.residual_multiplier,
        logit_multiplier=1 / config.logits_scaling,
    )


GRANITE_MOE = Family(
    _spec,
    renames={
        "block_sparse_moe": "mlp",
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "gate",
        "router": "gate",
    },
)
