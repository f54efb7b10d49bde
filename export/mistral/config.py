"""The Hugging Face config of a native checkpoint."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from moeforge.export.mistral.params import Params, read_params


def hugging_face_config(folder: Path) -> dict[str, Any]:
    """The content of config.json, less the dtype, which only the weights can tell."""
    return model_config(read_params(folder))


def model_config(params: Params) -> dict[str, Any]:
    model_type = "mixtral" if params.experts else "ministral" if params.layer_types else "mistral"
    config: dict[str, Any] = {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": params.vocabulary,
        "hidden_size": params.hidden,
        "num_hidden_layers": params.layers,
        "num_attention_heads": params.heads,
        "num_key_value_heads": params.kv_heads,
        "head_dim": params.head_size,
        "intermediate_size": params.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": params.norm_epsilon,
        "tie_word_embeddings": params.tied_embeddings,
        "max_position_embeddings": params.context,
        # Written even when null, since MistralConfig defaults to 4096.
        "sliding_window": params.window,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": params.rope_theta,
            **(params.rope_scaling or {}),
        },
        # transformers 4 silently ignores rope_parameters, and reads rope_theta and rope_scaling.
        "rope_theta": params.rope_theta,
        **generation_config(params),
    }
    if params.rope_scaling:
        config["rope_scaling"] = dict(params.rope_scaling)
    if params.layer_types:
        config["layer_types"] = list(params.layer_types)
    if params.experts:
        config |= {"num_local_experts": params.experts.count, "num_experts_per_tok": params.experts.per_token}
    return config


def generation_config(params: Params) -> dict[str, Any]:
    return {
        "bos_token_id": params.bos_id,
        "eos_token_id": params.eos_id,
        # Without a version, transformers takes a Tekken tokenizer for an early faulty one, and warns.
        "transformers_version": version("transformers"),
    }
