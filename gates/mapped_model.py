"""transformers' Mistral or Mixtral over weights that stay on disk, so that it needs memory for one expert at most."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from moeforge.export.checkpoint import Checkpoint
from moeforge.gates.mapped_matmul import mapped_linear


def mapped_model(checkpoint: Checkpoint) -> Any:
    """It computes in float32. Raises `KeyError` for a tensor that the model needs and the checkpoint lacks."""
    config = deepcopy(checkpoint.architecture.config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="sdpa", experts_implementation="eager"
        )
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    tensors = {name.replace("block_sparse_moe", "mlp"): stored.mapped for name, stored in checkpoint.tensors.items()}
    if config.tie_word_embeddings:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for fused, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
                experts = range(len(getattr(module, fused)))
                delattr(module, fused)
                setattr(
                    module, fused, _Fused([[tensors[f"{name}.{e}.{part}.weight"] for part in parts] for e in experts])
                )
        elif isinstance(module, nn.Linear | nn.Embedding):
            forward: Callable[..., Tensor] = mapped_linear if isinstance(module, nn.Linear) else _look_up
            module.forward = partial(forward, weight=tensors[f"{name}.weight"])  # type: ignore[method-assign]
        elif hasattr(module, "weight"):  # a norm or a router
            module.weight = nn.Parameter(tensors[f"{name}.weight"].float())
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class _Fused:
    """Stands in for a tensor [experts, rows, columns], and widens an expert only when it is asked for."""

    parts: list[list[Tensor]]  # for each expert, the matrices that lie one above the other

    def __getitem__(self, expert: int) -> Tensor:
        parts = self.parts[expert]
        fused = torch.empty(sum(map(len, parts)), parts[0].shape[1], dtype=torch.float32)
        for rows, part in zip(fused.chunk(len(parts)), parts, strict=True):
            rows.copy_(part)
        return fused


def _look_up(tokens: Tensor, weight: Tensor) -> Tensor:
    return weight[tokens].float()
