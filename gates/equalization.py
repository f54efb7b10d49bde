"""Gives the reference the powers of two by which a build evened out a model's columns (engines/equalize.py).

The bundle only names the factors. That they cancel is ensured here, so a build that misapplies one fails its gate.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from moeforge.gates.rounded_weights import Parameters

EQUALIZATION = "equalization.json"  # in a bundle, unless no column needed it

# By site, the exponent of each channel that has one. A site is a norm, or a down or output projection.
Equalization = Mapping[str, Mapping[int, int]]

# What reads each norm's output, among the parameters of its layer.
READERS = {
    "input_layernorm": r"\.[qkv]_proj\.weight",
    "post_attention_layernorm": r"\.mlp\.(?!.*down_proj)",
    "norm": r"lm_head",
}


def read_equalization(bundle: Path) -> Equalization:
    sites = json.loads(file.read_bytes()) if (file := bundle / EQUALIZATION).is_file() else {}
    return {site: {int(channel): exponent for channel, exponent in each.items()} for site, each in sites.items()}


def rescale(parameters: Parameters, equalization: Equalization, head_size: int) -> None:
    """Takes the parameters of one layer, or those outside the layers, by transformers' names less "model."."""
    weights = {name.replace("block_sparse_moe", "mlp"): parameter.data for name, parameter in parameters}
    for site, exponents in equalization.items():
        if (weight := weights.get(f"{site}.weight", weights.get(site))) is None:
            continue
        if (kind := site.rpartition(".")[2]) in READERS:
            weight *= (factors := _factors(exponents, weight))
            for name, reader in weights.items():
                if re.search(READERS[kind], name):
                    reader /= factors
        elif kind == "o_proj":
            values = weights[name := site.replace("o_proj", "v_proj.weight")]
            factors = _factors(exponents, values[:, 0])
            values *= factors.unsqueeze(1)
            if (bias := weights.get(name.replace("weight", "bias"))) is not None:
                bias *= factors
            weight.view(len(weight), len(values) // head_size, -1, head_size).div_(factors.view(-1, 1, head_size))
        else:
            name = site.replace("down_proj", "gate_up_proj" if weight.ndim == 3 else "up_proj.weight")
            up = weights[name][..., -weight.shape[-1] :, :]  # [experts, F, D] or [F, D]
            factors = _factors(exponents, up[..., 0])
            up *= factors.unsqueeze(-1)
            weight /= factors.unsqueeze(-2)


def _factors(exponents: Mapping[int, int], like: Tensor) -> Tensor:
    factors = torch.ones(like.numel())
    factors[list(exponents)] = torch.tensor(list(exponents.values())).exp2()
    return factors.view(like.shape).to(like.device)
