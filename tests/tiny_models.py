"""Tiny seeded checkpoints, written by transformers."""

import numpy as np
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

VOCABULARY = 300
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 640,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "intermediate_size": 96}
FAMILIES = {
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "mistral": {"sliding_window": 24},
    "ministral": {"sliding_window": 24, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "llama": {},
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def tiny_model(family, seed=0, **settings):
    """With transformers' own small weights and gains of 1, a wrong graph would still match."""
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval().requires_grad_(False)
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5, generator=random)
        else:
            parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5, generator=random)
    return model


def tiny_tokenizer():
    """One token for each byte, so that most characters are split between tokens."""
    entries = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({entry: at for at, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def save(model, folder, tokenizer=False, **options):
    model.save_pretrained(folder, **options)
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return folder


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().numpy()


def kl(expected, actual):
    expected, actual = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, actual))
    return (expected.exp() * (expected - actual)).sum(-1).numpy()
