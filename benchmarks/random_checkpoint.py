"""Writes a seeded random checkpoint of a real model's exact size, one layer to a shard.

python -m benchmarks.random_checkpoint olmoe FOLDER [--layers 2]
python -m benchmarks.random_checkpoint mixtral-native FOLDER --layers 2
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
import typer
from safetensors.torch import save_file

Shapes = dict[str, tuple[int, ...]]

OLMOE = {
    "architectures": ["OlmoeForCausalLM"],
    "model_type": "olmoe",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MIXTRAL = {
    "dim": 4096,
    "head_dim": 128,
    "hidden_dim": 14336,
    "n_heads": 32,
    "n_kv_heads": 8,
    "norm_eps": 1e-5,
    "vocab_size": 32000,
    "rope_theta": 1e6,
    "moe": {"num_experts": 8, "num_experts_per_tok": 2},
}


def olmoe_shards(layers: int) -> Iterator[Shapes]:
    yield {"model.embed_tokens.weight": (50304, 2048), "model.norm.weight": (2048,), "lm_head.weight": (50304, 2048)}
    layer: Shapes = {f"self_attn.{part}_proj": (2048, 2048) for part in "qkvo"} | {"mlp.gate": (64, 2048)}
    for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
        layer[norm] = (2048,)
    for expert in range(64):
        for part, shape in {"gate": (1024, 2048), "up": (1024, 2048), "down": (2048, 1024)}.items():
            layer[f"mlp.experts.{expert}.{part}_proj"] = shape
    for index in range(layers):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}


def mixtral_shards(layers: int) -> Iterator[Shapes]:
    yield {"tok_embeddings.weight": (32000, 4096), "norm.weight": (4096,), "output.weight": (32000, 4096)}
    layer: Shapes = {"attention_norm": (4096,), "ffn_norm": (4096,), "feed_forward.gate": (8, 4096)}
    for part, rows in {"q": 4096, "k": 1024, "v": 1024, "o": 4096}.items():
        layer[f"attention.w{part}"] = (rows, 4096)
    for expert in range(8):
        for part, shape in {"w1": (14336, 4096), "w2": (4096, 14336), "w3": (14336, 4096)}.items():
            layer[f"feed_forward.experts.{expert}.{part}"] = shape
    for index in range(layers):
        yield {f"layers.{index}.{name}.weight": shape for name, shape in layer.items()}


def random_tensor(shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    """Large enough that every part of the model moves the logits."""
    if len(shape) == 1:
        return torch.empty(shape).uniform_(0.5, 1.5, generator=random).bfloat16()
    return torch.empty(shape).normal_(0, shape[-1] ** -0.5, generator=random).bfloat16()


def main(model: Literal["olmoe", "mixtral-native"], folder: Path, layers: int | None = None, seed: int = 0) -> None:
    if model == "olmoe":
        layers = layers or 16
        stem, shards, settings = "model", olmoe_shards(layers), ("config.json", OLMOE | {"num_hidden_layers": layers})
    else:
        layers = layers or 32
        stem, shards, settings = "consolidated", mixtral_shards(layers), ("params.json", MIXTRAL | {"n_layers": layers})

    folder.mkdir(parents=True)
    random = torch.Generator().manual_seed(seed)
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, start=1):
        file = f"{stem}-{number:05d}-of-{layers + 1:05d}.safetensors"
        save_file({name: random_tensor(shape, random) for name, shape in shapes.items()}, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / settings[0]).write_text(json.dumps(settings[1], indent=2))


if __name__ == "__main__":
    typer.run(main)
