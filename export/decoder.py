"""The one decoder behind every family. Its parameter names follow Hugging Face's.

Shape letters:
    B  rows of the batch          D  hidden size          E  experts
    T  new tokens in each row     H  query heads          K  experts chosen for a token
    N  B * T                      G  key/value heads      F  width of an expert
    P  positions given logits     S  size of a head       V  vocabulary
    C  capacity of the cache      L  layers               R  probes of the residual stream
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moeforge.export import ops
from moeforge.export.probes import PROBES
from moeforge.export.spec import DecoderSpec, DenseSpec, LayerSpec, SparseSpec

Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each [B, G, C, S]


class Positions(NamedTuple):
    """Where the new tokens stand in their rows."""

    past_lengths: Tensor  # [B]
    of_tokens: Tensor  # [B, T]
    cos: Tensor  # [C, S/2]
    sin: Tensor


@dataclass(frozen=True)
class Evidence:
    """What the layers leave for a gate to check."""

    residuals: list[Tensor]  # [B, T, D], after each attention and each MLP
    router_logits: list[Tensor]  # [N, E], of each sparse layer


class Decoder(nn.Module):
    def __init__(self, spec: DecoderSpec, context: int) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = nn.Embedding(spec.vocabulary, spec.hidden)
        self.layers = nn.ModuleList(Layer(spec, layer, context) for layer in spec.layers)
        self.norm = nn.RMSNorm(spec.hidden, spec.norm_epsilon)
        self.lm_head = None if spec.tied_embeddings else nn.Linear(spec.hidden, spec.vocabulary, bias=False)
        self.cos = nn.Buffer(torch.empty(context, spec.head_size // 2))
        self.sin = nn.Buffer(torch.empty(context, spec.head_size // 2))
        self.probe_directions = nn.Buffer(torch.empty(spec.hidden, PROBES))

    def forward(
        self, input_ids: Tensor, past_lengths: Tensor, logit_positions: Tensor, caches: list[Cache]
    ) -> tuple[Tensor, list[Cache], Tensor, Tensor | None]:
        """Takes [B, T], [B], indices [P] along T, and the caches.

        Returns logits [B, P, V], the updated caches, probes [B, T, 2L*R] and router logits [N, L*E].
        """
        of_tokens = past_lengths.unsqueeze(1) + torch.arange(input_ids.shape[1])
        positions = Positions(past_lengths, of_tokens, self.cos, self.sin)

        x = scaled(self.embed_tokens(input_ids), self.spec.embedding_multiplier)  # [B, T, D]
        updated, evidence = [], Evidence([], [])
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, positions, cache, evidence)
            updated.append(cache)

        wanted = scaled(self.norm(x).index_select(1, logit_positions), self.spec.logit_multiplier)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        probes = torch.cat([residual @ self.probe_directions for residual in evidence.residuals], dim=-1)
        routing = torch.cat(evidence.router_logits, dim=-1) if evidence.router_logits else None
        return nn.functional.linear(wanted, head.weight), updated, probes, routing


class Layer(nn.Module):
    def __init__(self, spec: DecoderSpec, layer: LayerSpec, context: int) -> None:
        super().__init__()
        self.multiplier = spec.residual_multiplier
        self.input_layernorm = nn.RMSNorm(spec.hidden, spec.norm_epsilon)
        self.self_attn = Attention(spec, layer.window or context)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden, spec.norm_epsilon)
        mlp = layer.mlp
        self.mlp = SparseMlp(spec.hidden, mlp) if isinstance(mlp, SparseSpec) else DenseMlp(spec.hidden, mlp)

    def forward(self, x: Tensor, positions: Positions, cache: Cache, evidence: Evidence) -> tuple[Tensor, Cache]:
        attended, cache = self.self_attn(self.input_layernorm(x), positions, cache)
        x = x + scaled(attended, self.multiplier)
        evidence.residuals.append(x)

        normed = self.post_attention_layernorm(x)
        mixed = self.mlp(normed, evidence) if isinstance(self.mlp, SparseMlp) else self.mlp(normed)
        x = x + scaled(mixed, self.multiplier)
        evidence.residuals.append(x)
        return x, cache


class Attention(nn.Module):
    def __init__(self, spec: DecoderSpec, window: int) -> None:
        super().__init__()
        self.spec = spec
        self.window = window
        q_width, k_width, _ = spec.qkv_widths
        self.qkv_proj = nn.Linear(spec.hidden, sum(spec.qkv_widths), bias=spec.qkv_bias)
        self.o_proj = nn.Linear(q_width, spec.hidden, bias=spec.output_bias)
        if spec.qk_norm:
            per_head = spec.qk_norm == "head"
            self.q_norm = GroupedNorm(spec.head_size if per_head else q_width, spec.norm_epsilon)
            self.k_norm = GroupedNorm(spec.head_size if per_head else k_width, spec.norm_epsilon)

    def forward(self, x: Tensor, positions: Positions, cache: Cache) -> tuple[Tensor, Cache]:
        spec = self.spec
        q, k, v = self.qkv_proj(x).split(spec.qkv_widths, dim=-1)  # [B, T, H*S] and twice [B, T, G*S]
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.clip_qkv is not None:
            q, k, v = (part.clamp(-spec.clip_qkv, spec.clip_qkv) for part in (q, k, v))
        q, k = rotated(q, positions, spec.heads), rotated(k, positions, spec.kv_heads)

        keys = ops.kv_cache_update(cache[0], k, positions.past_lengths)
        values = ops.kv_cache_update(cache[1], v, positions.past_lengths)
        attended = ops.cached_attention(q, keys, values, positions.of_tokens, spec.attention_scale, self.window)
        return self.o_proj(attended), (keys, values)


class GroupedNorm(nn.RMSNorm):
    """Normalises each run of channels by itself: each head, or the whole projection."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] == self.normalized_shape:
            return super().forward(x)
        return super().forward(x.unflatten(-1, (-1, *self.normalized_shape))).flatten(-2)


class DenseMlp(nn.Module):
    def __init__(self, hidden: int, spec: DenseSpec) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * spec.width, bias=False)
        self.down_proj = nn.Linear(spec.width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        y: Tensor = self.down_proj(nn.functional.silu(gate) * up)
        return y


class SparseMlp(nn.Module):
    def __init__(self, hidden: int, spec: SparseSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate = nn.Linear(hidden, spec.experts, bias=False)
        self.experts = nn.ParameterDict(
            {
                "gate_up_proj": torch.empty(spec.experts, 2 * spec.width, hidden),  # gate rows first
                "down_proj": torch.empty(spec.experts, hidden, spec.width),
            }
        )
        if spec.shared:
            self.shared_expert = DenseMlp(hidden, spec.shared)
            self.shared_expert_gate = nn.Linear(hidden, 1, bias=False)

    def forward(self, x: Tensor, evidence: Evidence) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])  # [N, D]
        logits = self.gate(tokens)
        evidence.router_logits.append(logits)
        weights, chosen = ops.top_k_route(logits, self.spec.top_k, self.spec.renormalize)
        y = ops.experts(tokens, weights, chosen, self.experts["gate_up_proj"], self.experts["down_proj"])
        if self.spec.shared:
            y = y + self.shared_expert_gate(tokens).sigmoid() * self.shared_expert(x).view_as(tokens)
        return y.view_as(x)


def rotated(x: Tensor, positions: Positions, heads: int) -> Tensor:
    return torch.onnx.ops.rotary_embedding(x, positions.cos, positions.sin, positions.of_tokens, num_heads=heads)


def scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * float(multiplier)
