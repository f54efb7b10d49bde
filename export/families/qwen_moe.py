"""Qwen2-MoE and Qwen3-MoE: some layers may be dense."""

from dataclasses import replace

from transformers import PreTrainedConfig

from moeforge.export.families.family import Family, plain_spec, windows_by_layer_type
from moeforge.export.spec import DecoderSpec, DenseSpec, SparseSpec


def _mlps(config: PreTrainedConfig, shared: DenseSpec | None) -> list[DenseSpec | SparseSpec]:
    sparse = SparseSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        shared=shared,
    )
    return [
        sparse
        if sparse.experts and index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        else DenseSpec(config.intermediate_size)
        for index in range(config.num_hidden_layers)
    ]


def _qwen2(config: PreTrainedConfig) -> DecoderSpec:
    mlps = _mlps(config, shared=DenseSpec(config.shared_expert_intermediate_size))
    return replace(plain_spec(config, mlps, windows_by_layer_type(config)), qkv_bias=config.qkv_bias)


def _qwen3(config: PreTrainedConfig) -> DecoderSpec:
    return replace(
        plain_spec(config, _mlps(config, shared=None), config.sliding_window),
        qk_norm="head",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


QWEN2_MOE = Family(_qwen2)
QWEN3_MOE = Family(_qwen3)
