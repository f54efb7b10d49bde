"""Finds each parameter of the decoder in a checkpoint, and checks that the two agree."""

from collections.abc import Iterator, Mapping, Sequence

from moeforge.export.checkpoint import Checkpoint
from moeforge.export.errors import CheckpointError
from moeforge.export.lazy_weight import LazyWeight
from moeforge.export.tensor_files import StoredTensor

Shape = tuple[int, ...]


def find_weights(checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> dict[str, LazyWeight]:
    """Takes the decoder's parameter shapes by name. Only a tied head's values are read."""
    tensors = _UnclaimedTensors(checkpoint)
    spec = checkpoint.architecture.spec
    if spec.tied_embeddings:
        tensors.merge_tied_head()
    weights = {name: _find(tensors, name, shape, spec.qkv_widths) for name, shape in shapes.items()}
    tensors.expect_none_left()
    return weights


def _find(tensors: "_UnclaimedTensors", name: str, shape: Shape, qkv_widths: Sequence[int]) -> LazyWeight:
    if name in tensors and len(shape) == 3:
        fused = tensors.claim(name, shape)
        return LazyWeight.of_matrices(lambda: map(fused.read, range(shape[0])), shape)
    parts = [tensors.claim(*part) for part in _parts(name, shape, qkv_widths)]
    return LazyWeight.of_matrices(lambda: (part.read() for part in parts), shape)


def _parts(name: str, shape: Shape, qkv_widths: Sequence[int]) -> Iterator[tuple[str, Shape]]:
    """The checkpoint's tensors that, laid end to end, make one parameter."""
    if len(shape) == 3:
        experts, projection = name.rsplit(".", 1)
        for expert in range(shape[0]):
            yield from _parts(f"{experts}.{expert}.{projection}.weight", shape[1:], qkv_widths)
    elif "qkv_proj" in name:
        for part, width in zip("qkv", qkv_widths, strict=True):
            yield name.replace("qkv", part), (width, *shape[1:])
    elif "gate_up_proj" in name:
        for part in ("gate", "up"):
            yield name.replace("gate_up", part), (shape[0] // 2, shape[1])
    else:
        yield name, shape


class _UnclaimedTensors:
    """The checkpoint's tensors that no parameter has taken yet, under the decoder's names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._tensors: dict[str, StoredTensor] = {}
        for name, tensor in checkpoint.tensors.items():
            # Older checkpoints store the rope frequencies, which transformers also takes from the config.
            if name.endswith("rotary_emb.inv_freq"):
                continue
            for theirs, ours in checkpoint.architecture.family.renames.items():
                name = name.replace(theirs, ours)
            if self._tensors.setdefault(name.removeprefix("model."), tensor) is not tensor:
                raise _unused(tensor)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def claim(self, name: str, shape: Shape) -> StoredTensor:
        if name not in self._tensors:
            raise CheckpointError(
                f"{self._folder}: the config calls for {name}, but no file of weights holds it. "
                "Check that the config and the weights belong together."
            )
        tensor = self._tensors.pop(name)
        tensor.expect_shape(*shape)
        return tensor

    def merge_tied_head(self) -> None:
        head = self._tensors.pop("lm_head.weight", None)
        if head and not head.mapped.equal(self._tensors.setdefault("embed_tokens.weight", head).mapped):
            raise CheckpointError(
                f"{head.file}: lm_head.weight differs from the embeddings that the config ties it to. "
                "Set tie_word_embeddings to false in config.json."
            )

    def expect_none_left(self) -> None:
        if self._tensors:
            raise _unused(next(iter(self._tensors.values())))


def _unused(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.file}: {tensor.name} has no place in the model that the config describes. "
        "Check that the config and the weights belong together."
    )
