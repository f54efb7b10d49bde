"""OLMoE: q and k are normalised across all heads at once, and routing weights need not sum to 1."""

from dataclasses import replace

from transformers import PreTrainedConfig

from moeforge.export.families.family import Family, plain_spec
from moeforge.export.spec import DecoderSpec, SparseSpec


def _spec(config: PreTrainedConfig) -> DecoderSpec:
    mlp = SparseSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        renormalize=config.norm_topk_prob,
    )
    return replace(
        plain_spec(config, mlp),
        qk_norm="projection",
        clip_qkv=config.clip_qkv,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


OLMOE = Family(_spec)
