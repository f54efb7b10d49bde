"""Reads the parameters of a native checkpoint, in Mistral's spelling or in Hugging Face's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeforge.export.json_files import read_json
from moeforge.export.mistral.layout import params_file
from moeforge.export.mistral.settings import Settings

DEFAULT_CONTEXT = 32768

TEXT_ONLY = "Use a text-only Mistral or Mixtral checkpoint."
OTHER_MODELS = {
    ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"): (
        "latent attention (Mistral Large 3, Small 4)",
        TEXT_ONLY,
    ),
    ("vision_encoder", "vision_config", "multimodal"): ("a vision or audio model", TEXT_ONLY),
    ("quantization", "quantization_config"): (
        "a pre-quantised (fp8 or integer) checkpoint",
        "Use the unquantised release.",
    ),
}
SUPPORTED_VALUES = {
    "model_type": ("transformer", "mistral", "ministral", "mixtral"),
    "activation": ("silu",),
    "hidden_act": ("silu",),
}
NO_EFFECT_ON_INFERENCE = (
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "dtype",
    "initializer_range",
    "lora",  # left over from a merge; an adapter's own tensors and files are refused
    "max_batch_size",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "torch_dtype",
    "transformers_version",
    "use_cache",
)


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int


@dataclass(frozen=True)
class Params:
    file: Path
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    experts: Experts | None
    norm_epsilon: float
    tied_embeddings: bool
    context: int
    window: int | None
    layer_types: tuple[str, ...] | None  # only where some layers have the window and some do not
    rope_theta: float
    rope_scaling: Mapping[str, Any] | None  # in transformers' terms
    bos_id: int
    eos_id: int | list[int]


def read_params(folder: Path) -> Params:
    file = params_file(folder)
    settings = Settings(file, read_json(file))
    _refuse_other_models(settings)

    hidden = settings.size("dim", "hidden_size")
    layers = settings.size("n_layers", "num_hidden_layers")
    heads = settings.size("n_heads", "num_attention_heads")
    experts = _experts(settings)
    window, layer_types = _windows(settings, layers)
    if experts and layer_types:
        raise settings.error(
            "sliding_window",
            "differs between layers, which Mixtral does not allow",
            "Give all layers one window.",
        )
    # The first releases state no base: it was 1e4 for Mistral 7B, which has a window, and 1e6 for Mixtral.
    rope_theta, rope_scaling = _rope(settings, default_theta=1e4 if window else 1e6)
    max_seq_len = settings.size("max_seq_len", default=DEFAULT_CONTEXT)

    params = Params(
        file=file,
        vocabulary=settings.size("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=settings.size("n_kv_heads", "num_key_value_heads", default=heads),
        head_size=settings.size("head_dim", default=hidden // heads),
        mlp_width=settings.size("hidden_dim", "intermediate_size"),
        experts=experts,
        norm_epsilon=settings.number("norm_eps", "rms_norm_eps"),
        tied_embeddings=settings.flag("tied_embeddings", "tie_word_embeddings", default=False),
        context=settings.size("max_position_embeddings", default=max_seq_len),
        window=window,
        layer_types=layer_types,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        bos_id=settings.take("bos_token_id", default=1),
        eos_id=settings.take("eos_token_id", default=2),
    )
    for key in NO_EFFECT_ON_INFERENCE:
        settings.take(key)
    settings.finish()
    return params


def _refuse_other_models(settings: Settings) -> None:
    for keys, (model, cure) in OTHER_MODELS.items():
        for key in keys:
            if key in settings:
                raise settings.error(key, f"marks {model}, which is not supported", cure)
    for key, values in SUPPORTED_VALUES.items():
        settings.expect(key, *values)


def _experts(settings: Settings) -> Experts | None:
    if "num_local_experts" in settings:
        return Experts(settings.size("num_local_experts"), settings.size("num_experts_per_tok"))
    if "moe" not in settings:
        return None
    moe = settings.section("moe")
    if moe.take("num_shared_experts"):
        raise moe.error(
            "num_shared_experts",
            "marks shared experts (Mistral Large 3, Small 4), which Mixtral lacks",
            TEXT_ONLY,
        )
    experts = Experts(moe.size("num_experts"), moe.size("num_experts_per_tok"))
    moe.finish()
    return experts


def _windows(settings: Settings, layers: int) -> tuple[int | None, tuple[str, ...] | None]:
    """A list is a pattern that repeats over the layers, with null for full attention."""
    value = settings.take("sliding_window", "_sliding_window", "ragged_attention")
    pattern = value if isinstance(value, list) else [value]
    if not all(size is None or (str(size).isdecimal() and int(size) > 0) for size in pattern):
        raise settings.error("sliding_window", f"must hold positive integers or null, not {json.dumps(value)}")
    if not pattern or layers % len(pattern):
        raise settings.error("sliding_window", f"has {len(pattern)} entries, which do not tile {layers} layers")
    sizes = {int(size) for size in pattern if size is not None}
    if len(sizes) > 1:
        raise settings.error(
            "sliding_window", "has several sizes, which transformers cannot express", "Use one size, or null."
        )
    window = max(sizes, default=None)
    if window and None in pattern:
        types = tuple("full_attention" if size is None else "sliding_attention" for size in pattern)
        return window, types * (layers // len(pattern))
    return window, None


def _rope(settings: Settings, default_theta: float) -> tuple[float, dict[str, Any] | None]:
    theta = settings.number("rope_theta", default=default_theta)
    # A config.json saved by transformers 5 keeps the base here.
    nested = settings.section("rope_parameters")
    theta = nested.number("rope_theta", default=theta)
    nested.expect("rope_type", "default")
    nested.finish()
    return theta, _yarn(settings.section("yarn")) if "yarn" in settings else None


def _yarn(yarn: Settings) -> dict[str, Any]:
    scaling = {
        "rope_type": "yarn",
        "factor": yarn.number("factor"),
        "original_max_position_embeddings": yarn.size("original_max_position_embeddings"),
        "beta_fast": yarn.number("beta", default=32),
        "beta_slow": yarn.number("alpha", default=1),
    }
    if not yarn.flag("apply_scale", default=True):
        scaling["attention_factor"] = 1.0
    yarn.finish()
    return scaling
