"""Everything that tells one model's mathematics from another's."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's channels
    amplitude: float  # multiplies cos and sin; 1 except under YaRN


@dataclass(frozen=True)
class DenseSpec:
    """One SwiGLU network that every token passes through."""

    width: int


@dataclass(frozen=True)
class SparseSpec:
    """SwiGLU experts, of which a router picks a few for each token."""

    experts: int
    top_k: int
    width: int
    renormalize: bool  # whether the chosen experts' weights are made to sum to 1
    shared: DenseSpec | None = None  # an expert that every token passes through, behind a sigmoid gate


@dataclass(frozen=True)
class LayerSpec:
    mlp: DenseSpec | SparseSpec
    window: int | None  # how many positions a token sees, itself included; None for all


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    attention_scale: float

    # Departures from the plain Llama block.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["projection", "head"] | None = None
    clip_qkv: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logit_multiplier: float = 1.0

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def sparse_layers(self) -> list[SparseSpec]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, SparseSpec)]
