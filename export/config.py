"""Turns a checkpoint's config into a decoder spec, or refuses it by name."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from moeforge.export.errors import CheckpointError
from moeforge.export.families import FAMILIES
from moeforge.export.families.family import Family
from moeforge.export.spec import DecoderSpec

MAX_LAYERS = 1024
# Settings that are read although a family's config class may not declare them.
UNDECLARED = ("head_dim", "partial_rotary_factor", "rope_scaling", "rope_theta", "sliding_window")


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig
    family: Family
    spec: DecoderSpec


def read_architecture(settings: Mapping[str, Any], origin: str | Path) -> Architecture:
    """`settings` is the content of a config.json; `origin` names it in errors."""
    try:
        config = _parse(settings)
        family = FAMILIES[config.model_type]
        spec = family.spec(config)
        _check_sizes(spec)
    except CheckpointError as error:
        raise CheckpointError(f"{origin}: {error}") from error
    except (StrictDataclassError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise CheckpointError(f"{origin}: a setting is invalid: {' '.join(str(error).split())}") from error
    return Architecture(config, family, spec)


def _parse(settings: Mapping[str, Any]) -> PreTrainedConfig:
    """Goes through transformers, which knows the defaults and the older spellings of each key."""
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        raise CheckpointError(f'model type "{model_type}" is not supported (supported: {", ".join(FAMILIES)})')
    if settings.get("quantization_config"):
        raise CheckpointError(
            "quantization_config marks a pre-quantised checkpoint, which is not supported. "
            "Use the unquantised release; moeforge quantises it for you"
        )
    declared = {field.name for field in fields(CONFIG_MAPPING[model_type])}
    for key in sorted(declared.difference(field.name for field in fields(PreTrainedConfig)).union(UNDECLARED)):
        refuse_quoted_number(key, settings.get(key))
    layers = settings.get("num_hidden_layers", 1)
    if not isinstance(layers, int) or not 0 < layers <= MAX_LAYERS:
        raise CheckpointError(f"num_hidden_layers must be from 1 to {MAX_LAYERS}")
    if model_type == "mistral" and "layer_types" in settings:
        model_type = "ministral"  # as AutoConfig.from_pretrained reads Ministral's first release
    # Settings that name code or kernels to load are dropped: a checkpoint supplies numbers only.
    numbers = {
        key: deepcopy(value)
        for key, value in settings.items()
        if key not in ("model_type", "auto_map") and not key.endswith(("_implementation", "_implementation_internal"))
    }
    numbers["pad_token_id"] = None  # it matters only in training, and torch refuses one beyond the embeddings
    if isinstance(scaling := numbers.get("rope_scaling"), dict) and isinstance(numbers.get("rope_parameters"), dict):
        # As when YaRN is added to a config of transformers 5, which would drop the model's rope_theta for its default.
        stated = numbers.pop("rope_parameters")
        numbers["rope_scaling"] = {key: stated[key] for key in stated.keys() - {"rope_type", "type"}} | scaling
    config: PreTrainedConfig = AutoConfig.for_model(model_type, **numbers)
    return config


def refuse_quoted_number(key: str, value: object) -> None:
    """Looks inside objects and lists too."""
    if isinstance(value, dict):
        for inner, each in value.items():
            refuse_quoted_number(f"{key}.{inner}", each)
    elif isinstance(value, list):
        for each in value:
            refuse_quoted_number(key, each)
    elif isinstance(value, str) and re.fullmatch(r"\s*[-+]?[\d_.]+(e[-+]?\d+)?\s*", value, re.IGNORECASE):
        raise CheckpointError(f'{key} must be a number, not the text "{value}". Remove the quotes')


def _check_sizes(spec: DecoderSpec) -> None:
    sizes = {
        "vocab_size": spec.vocabulary,
        "hidden_size": spec.hidden,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "max_position_embeddings": spec.max_positions,
        "intermediate_size": min(layer.mlp.width for layer in spec.layers),
        "sliding_window": min((layer.window for layer in spec.layers if layer.window is not None), default=1),
    }
    for key, size in sizes.items():
        if size < 1:
            raise CheckpointError(f"{key} must be positive, not {size}")
    if spec.heads % spec.kv_heads:
        raise CheckpointError("num_attention_heads must be a multiple of num_key_value_heads")
    if spec.head_size % 2:
        raise CheckpointError(f"the head size must be even, not {spec.head_size}")
    for mlp in spec.sparse_layers:
        if not 0 < mlp.top_k <= mlp.experts:
            raise CheckpointError(f"num_experts_per_tok must be from 1 to {mlp.experts}")
