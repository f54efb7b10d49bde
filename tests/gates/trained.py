"""A tiny model that has learnt something, and so has quality to lose."""

import copy
import functools

import torch

from moeforge.gates.texts import probe_texts
from tests.tiny_models import tiny_model, tiny_tokenizer


def trained_model():
    return copy.deepcopy(_trained())


@functools.cache
def _trained():
    model = tiny_model("olmoe", num_experts=4, num_experts_per_tok=2).requires_grad_(True)
    text = torch.tensor(tiny_tokenizer().encode(" ".join(text.plain for text in probe_texts()), verbose=False))
    optimizer, random = torch.optim.Adam(model.parameters(), 0.01), torch.Generator().manual_seed(0)
    for starts in torch.randint(len(text) - 32, (80, 12, 1), generator=random):
        batch = text[starts + torch.arange(32)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def trade_with_mlp_norms(model, factor=1024):
    """Leaves the model's function as it is: every 32nd gain shrinks, and the columns that read it grow."""
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[::32] /= factor
        for name, matrix in layer.mlp.named_parameters():
            if "down_proj" not in name:
                matrix[..., ::32] *= factor
    return model


def with_noisy_mlps(model, share):
    random = torch.Generator().manual_seed(0)
    for name, matrix in model.named_parameters():
        if ".mlp." in name:
            matrix += share * matrix.std() * torch.randn(matrix.shape, generator=random)
    return model
