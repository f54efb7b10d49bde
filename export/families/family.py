"""The contract that each family fulfils, and the settings that all of them spell alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedConfig

from moeforge.export.errors import CheckpointError
from moeforge.export.rope import max_positions, read_rope
from moeforge.export.spec import DecoderSpec, DenseSpec, LayerSpec, SparseSpec


@dataclass(frozen=True)
class Family:
    spec: Callable[[PreTrainedConfig], DecoderSpec]
    # Parts of this family's tensor names, and what the decoder calls them. Applied in order.
    renames: Mapping[str, str] = field(default_factory=dict)


def plain_spec(
    config: PreTrainedConfig,
    mlp: DenseSpec | SparseSpec | Sequence[DenseSpec | SparseSpec],
    window: int | Sequence[int | None] | None = None,
) -> DecoderSpec:
    """A Llama-style decoder. `mlp` and `window` are given once for all layers, or for each."""
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f'hidden_act "{config.hidden_act}" is not supported (supported: silu)')
    if not getattr(config, "is_causal", True):
        raise CheckpointError("is_causal false is not supported")
    mlps = mlp if isinstance(mlp, Sequence) else [mlp] * config.num_hidden_layers
    windows = window if isinstance(window, Sequence) else [window] * config.num_hidden_layers
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return DecoderSpec(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=max_positions(config),
        norm_epsilon=config.rms_norm_eps,
        rope=read_rope(config, head_size),
        tied_embeddings=config.tie_word_embeddings,
        layers=tuple(LayerSpec(*layer) for layer in zip(mlps, windows, strict=True)),
        attention_scale=head_size**-0.5,
    )


def windows_by_layer_type(config: PreTrainedConfig) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for layer_type in config.layer_types:
        if layer_type not in windows:
            raise CheckpointError(f'layer type "{layer_type}" is not supported (supported: {", ".join(windows)})')
    return [windows[layer_type] for layer_type in config.layer_types]
