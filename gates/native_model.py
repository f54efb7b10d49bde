"""A Mistral-native checkpoint, computed as mistral-inference computes it, in float32.

It reads the native files by itself, and rearranges no weight: it shares nothing with the converter that it checks.
N is the number of tokens, D the model's width and H the head size.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import silu

from moeforge.gates.mapped_matmul import mapped_linear

# The parts of the tensors' names, beside numbers. Training tools add others, such as `module`.
NAME_PARTS = {
    *("tok_embeddings", "layers", "norm", "output", "weight", "attention_norm", "attention", "wq", "wk", "wv", "wo"),
    *("ffn_norm", "feed_forward", "block_sparse_moe", "gate", "experts", "w1", "w2", "w3"),
}


class NativeModel:
    def __init__(self, params_file: Path, weight_files: Sequence[Path]) -> None:
        self._params: dict[str, Any] = json.loads(params_file.read_bytes())
        self._tensors = {
            ".".join(part for part in name.split(".") if part in NAME_PARTS or part.isdigit()): tensor.detach()
            for file in weight_files
            for name, tensor in _mapped(file).items()
        }
        self.vocabulary, width = self._tensors["tok_embeddings.weight"].shape
        self.layers: int = self._setting("n_layers", "num_hidden_layers")
        self._head_size: int = self._setting("head_dim") or width // self._setting("n_heads", "num_attention_heads")
        moe = self._setting("moe") or self._params
        self.top_k: int = moe.get("num_experts_per_tok") or 0
        self.experts: int = moe.get("num_experts") or moe.get("num_local_experts") or 0

    def window(self, layer: int) -> int | None:
        """How many positions a token sees, itself included."""
        stated = self._setting("sliding_window", "_sliding_window", "ragged_attention")
        size = stated[layer % len(stated)] if isinstance(stated, list) else stated
        return None if size is None else int(size)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._tensors["tok_embeddings.weight"][tokens].float()

    def attention(self, layer: int, residual: Tensor, positions: Tensor) -> Tensor:
        """What the layer's attention adds to the residual stream, [N, D]."""
        normed, name = self._norm(residual, f"layers.{layer}.attention_norm"), f"layers.{layer}.attention"
        query, key, value = (
            self._linear(normed, f"{name}.w{letter}").unflatten(-1, (-1, self._head_size)) for letter in "qkv"
        )  # each [N, heads, H]
        query, key = self._rotate(query, positions), self._rotate(key, positions)
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / math.sqrt(self._head_size)
        behind = torch.arange(len(residual))[:, None] - torch.arange(len(residual))
        seen = (behind >= 0) & (behind < (self.window(layer) or len(residual)))
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -math.inf).softmax(-1), value)
        return self._linear(mixed.flatten(1), f"{name}.wo")

    def feed_forward(self, layer: int, residual: Tensor) -> Tensor:
        """What the layer's MLP or experts add to the residual stream, [N, D]."""
        normed = self._norm(residual, f"layers.{layer}.ffn_norm")
        if not self.experts:
            return _swiglu(normed, *(self._tensors[f"layers.{layer}.feed_forward.w{n}.weight"] for n in "123"))
        scores, chosen = self.router_logits(layer, residual).topk(self.top_k)
        shares, added = scores.softmax(-1), torch.zeros_like(residual)
        for expert in chosen.unique().tolist():
            token, rank = torch.where(chosen == expert)
            added[token] += shares[token, rank, None] * self.expert(layer, expert, normed[token])
        return added

    def router_logits(self, layer: int, residual: Tensor) -> Tensor:
        """[N, experts]."""
        block = "block_sparse_moe" if self._is_stacked(layer) else "feed_forward"
        return self._linear(self._norm(residual, f"layers.{layer}.ffn_norm"), f"layers.{layer}.{block}.gate")

    def expert(self, layer: int, expert: int, normed: Tensor) -> Tensor:
        if not self._is_stacked(layer):
            name = f"layers.{layer}.feed_forward.experts.{expert}"
            return _swiglu(normed, *(self._tensors[f"{name}.w{n}.weight"] for n in "123"))
        # All three are [experts * width, D], so this w2 multiplies from the other side.
        w1, w2, w3 = (self._tensors[f"layers.{layer}.block_sparse_moe.w{n}"].chunk(self.experts)[expert] for n in "123")
        return _swiglu(normed, w1, w2.T, w3)

    def logits(self, residual: Tensor) -> Tensor:
        tied = self._setting("tied_embeddings", "tie_word_embeddings")
        return self._linear(self._norm(residual, "norm"), "tok_embeddings" if tied else "output")

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Each two neighbouring channels are one complex number, which turns with the position."""
        frequencies, length = self._rope()
        turns = torch.polar(torch.tensor(length), positions[:, None, None] * frequencies)
        return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    def _rope(self) -> tuple[Tensor, float]:
        """The radians for each position, [H / 2], and the factor on the lengths of queries and keys."""
        theta = (self._setting("rope_parameters") or {}).get("rope_theta") or self._setting("rope_theta")
        # The releases that state none are Mistral 7B v0.1, which has a window, and the first Mixtral.
        theta = theta or (1e4 if any(map(self.window, range(self.layers))) else 1e6)
        pairs = torch.arange(self._head_size // 2)
        frequencies = 1 / theta ** (2 * pairs / self._head_size)
        if not (yarn := self._setting("yarn")):
            return frequencies, 1.0

        # mistral-inference has no YaRN. This follows its paper: slow pairs are stretched, and fast ones are left alone.
        def pair_that_turns(times: float) -> float:
            wavelength = yarn["original_max_position_embeddings"] / times
            return self._head_size / 2 * math.log(wavelength / (2 * math.pi), theta)

        fast = max(0, math.floor(pair_that_turns(yarn.get("beta") or 32)))
        slow = min(self._head_size - 1, math.ceil(pair_that_turns(yarn.get("alpha") or 1)))
        stretched = ((pairs - fast) / ((slow - fast) or 1e-3)).clamp(0, 1)
        length = 1.0 if yarn.get("apply_scale") is False else 1 + 0.1 * math.log(max(1, yarn["factor"]))
        return frequencies.lerp(frequencies / yarn["factor"], stretched), length

    def _norm(self, x: Tensor, name: str) -> Tensor:
        epsilon: float = self._setting("norm_eps", "rms_norm_eps")
        return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * self._tensors[f"{name}.weight"].float()

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return mapped_linear(x, self._tensors[f"{name}.weight"])

    def _is_stacked(self, layer: int) -> bool:
        return f"layers.{layer}.block_sparse_moe.w1" in self._tensors

    def _setting(self, *spellings: str) -> Any:
        return next((self._params[key] for key in spellings if self._params.get(key) is not None), None)


def _swiglu(x: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    return mapped_linear(silu(mapped_linear(x, w1)) * mapped_linear(x, w3), w2)


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    tensors: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return tensors
