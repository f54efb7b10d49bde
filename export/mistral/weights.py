"""Maps native tensors to Hugging Face ones. Names and shapes are checked at once; values are read later."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.layout import is_pickle, numbered_pickle
from moeforge.export.mistral.params import Params
from moeforge.export.tensor_files import StoredTensor, open_tensor_file

DENSE_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class Weight:
    """A Hugging Face tensor: some rows of a native one, perhaps rearranged."""

    name: str
    source: StoredTensor
    rows: slice = field(default_factory=lambda: slice(None))
    rearrange: Callable[[torch.Tensor], torch.Tensor] = _unchanged

    @property
    def nbytes(self) -> int:
        return self.source.mapped[self.rows].nbytes

    def read(self) -> torch.Tensor:
        # A copy, since torch.save would write all the storage under a view, and safetensors refuses aliases.
        tensor = self.rearrange(self.source.read(self.rows))
        return tensor.clone(memory_format=torch.contiguous_format)


class _Unclaimed:
    """The native tensors that no Hugging Face tensor has been made from yet."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._tensors: dict[str, StoredTensor] = {}
        for file in files:
            for name, tensor in open_tensor_file(file).items():
                # Each of Mixtral's .pt shards repeats the embeddings, the last norm and the output.
                _expect_same(self._tensors.setdefault(name, tensor), tensor)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def claim(self, name: str, *shape: int) -> StoredTensor:
        if name not in self:
            raise self._missing(name)
        tensor = self._tensors.pop(name)
        tensor.expect_shape(*shape)
        return tensor

    def finish(self, params_file: Path) -> None:
        if self._tensors:
            tensor, *others = self._tensors.values()
            more = f" (and {len(others)} more)" if others else ""
            raise CheckpointError(
                f"{tensor.file}: {tensor.name}{more} is an extra tensor, with no place in the model that "
                f"{params_file.name} describes. Check that the two belong together."
            )

    def _missing(self, name: str) -> CheckpointError:
        first, *others = self._files
        where = f"{first} to {others[-1].name}" if others else first
        cure = "Check that the parameters and the weights belong together"
        if is_pickle(first):  # their names do not say how many there should be
            following = numbered_pickle(first, len(self._files))
            cure += f", and that no shard is missing ({following.name} would be next)"
        return CheckpointError(f"{where}: the tensor {name} is missing. {cure}.")


def plan_weights(params: Params, files: Sequence[Path]) -> list[Weight]:
    native = _Unclaimed(files)
    embeddings = native.claim("tok_embeddings.weight", params.vocabulary, params.hidden)
    weights = [Weight("model.embed_tokens.weight", embeddings)]
    for layer in range(params.layers):
        old, new = f"layers.{layer}", f"model.layers.{layer}"
        weights += _attention(native, params, old, new)
        weights += _feed_forward(native, params, old, new)
    weights.append(Weight("model.norm.weight", native.claim("norm.weight", params.hidden)))
    if not params.tied_embeddings:
        weights.append(Weight("lm_head.weight", native.claim("output.weight", *embeddings.shape)))
    elif "output.weight" in native:
        _expect_same(embeddings, native.claim("output.weight", *embeddings.shape))
    native.finish(params.file)
    return weights


def _attention(native: _Unclaimed, params: Params, old: str, new: str) -> Iterator[Weight]:
    def split_rotary_pairs(weight: torch.Tensor) -> torch.Tensor:
        """Mistral rotates rows 2i and 2i + 1 of a head together; transformers, rows i and i + half."""
        return weight.reshape(-1, params.head_size // 2, 2, params.hidden).transpose(1, 2).flatten(0, 2)

    hidden, queries, keys = params.hidden, params.heads * params.head_size, params.kv_heads * params.head_size
    yield Weight(f"{new}.input_layernorm.weight", native.claim(f"{old}.attention_norm.weight", hidden))
    old, new = f"{old}.attention", f"{new}.self_attn"
    for letter, rows in (("q", queries), ("k", keys)):
        source = native.claim(f"{old}.w{letter}.weight", rows, hidden)
        yield Weight(f"{new}.{letter}_proj.weight", source, rearrange=split_rotary_pairs)
    yield Weight(f"{new}.v_proj.weight", native.claim(f"{old}.wv.weight", keys, hidden))
    yield Weight(f"{new}.o_proj.weight", native.claim(f"{old}.wo.weight", hidden, queries))


def _feed_forward(native: _Unclaimed, params: Params, old: str, new: str) -> Iterator[Weight]:
    hidden, width = params.hidden, params.mlp_width
    shapes = {"w1": (width, hidden), "w2": (hidden, width), "w3": (width, hidden)}
    yield Weight(f"{new}.post_attention_layernorm.weight", native.claim(f"{old}.ffn_norm.weight", hidden))
    if params.experts is None:
        for matrix, shape in shapes.items():
            source = native.claim(f"{old}.feed_forward.{matrix}.weight", *shape)
            yield Weight(f"{new}.mlp.{DENSE_NAMES[matrix]}.weight", source)
        return

    experts = params.experts.count
    stacked = f"{old}.block_sparse_moe.gate.weight" in native
    old, new = f"{old}.{'block_sparse_moe' if stacked else 'feed_forward'}", f"{new}.block_sparse_moe"
    yield Weight(f"{new}.gate.weight", native.claim(f"{old}.gate.weight", experts, hidden))
    for matrix, shape in shapes.items():
        names = [f"experts.{expert}.{matrix}.weight" for expert in range(experts)]
        if stacked:
            stack = native.claim(f"{old}.{matrix}", experts * width, hidden)
            for expert, name in enumerate(names):
                rows = slice(expert * width, (expert + 1) * width)
                yield Weight(f"{new}.{name}", stack, rows, torch.t if matrix == "w2" else _unchanged)
        else:
            yield from (Weight(f"{new}.{name}", native.claim(f"{old}.{name}", *shape)) for name in names)


def _expect_same(first: StoredTensor, copy: StoredTensor) -> None:
    if copy is not first and not torch.equal(first.read(), copy.read()):
        raise CheckpointError(
            f"{copy.file}: {copy.name} should repeat {first.name} of {first.file.name}, but differs from it. "
            "Check that all the files come from one checkpoint."
        )
