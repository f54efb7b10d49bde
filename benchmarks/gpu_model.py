"""A random OLMoE that never touches the disk: as transformers' model, as our engines, and as a float32 reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from moeforge.engines.job import Job
from moeforge.engines.targets import TARGETS
from moeforge.engines.triton_build import lower_and_plan
from moeforge.export.checkpoint import Checkpoint
from moeforge.export.config import read_architecture
from moeforge.export.lazy_weight import LazyWeight
from moeforge.export.tensor_files import StoredTensor
from moeforge.export.trace import trace
from moeforge.gates.reference import Reference
from moeforge.pipeline.traced import dimensions_of
from moeforge.runtime import Engine
from moeforge.runtime.backend import Floats
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.manifest import Manifest, Origin, Recipe
from moeforge.runtime.progress import no_progress
from moeforge.runtime.triton_backend import DEVICE, TritonBackend

NOWHERE = Path("random-olmoe")


class RandomModel:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        architecture = read_architecture(settings, NOWHERE)
        with torch.device(DEVICE):
            peer = AutoModelForCausalLM.from_config(
                read_architecture(settings, NOWHERE).config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
            )
        self.peer: Any = peer.eval().requires_grad_(False)
        random = torch.Generator(DEVICE).manual_seed(0)
        for name, weight in self.peer.named_parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5, generator=random)
            else:  # embeddings as large as the layers' outputs, or all tokens would choose the same few experts
                weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5, generator=random)
        tensors = {name: StoredTensor(name, NOWHERE, tensor) for name, tensor in self.peer.state_dict().items()}
        self.checkpoint = Checkpoint(NOWHERE, architecture, tensors)

        size = dimensions_of(architecture.spec, architecture.spec.max_positions)
        self._model = trace(self.checkpoint, size.context)
        plan = lower_and_plan(self._model, Job(NOWHERE, TARGETS["triton"], "bf16", size, 1, no_progress))
        self._weights = dict(_evaluated(self._model.graph))
        recipe = Recipe("triton", "bf16", size.context, 1, {})
        self._manifest = Manifest("olmoe", Origin(str(NOWHERE), "", ""), recipe, size, plan, [], {}, {}, {})

    def engine(self, rows: int, context: int) -> Engine:
        """All of them share one copy of the weights."""
        manifest = replace(self._manifest, dimensions=replace(self._manifest.dimensions, context=context))
        return Engine(Bundle(NOWHERE, manifest), TritonBackend(manifest, self._model.graph, self._weights, rows))

    @torch.no_grad()
    def reference_logits(self, passages: Sequence[Sequence[int]], last: int) -> Floats:
        """[passages, last, V], from transformers in float32."""
        reference = Reference(self.checkpoint, passages)
        residual = reference.embed()
        for _, run in reference.layers():
            residual, _ = run(residual)
        ends = torch.cat([part[-last:] for part in residual.split([len(tokens) for tokens in passages])])
        return reference.logits(ends).view(len(passages), last, -1).cpu().numpy()


def _evaluated(graph: ir.Graph) -> Iterator[tuple[str, Tensor]]:
    for name, value in graph.initializers.items():
        weight = value.const_value
        if isinstance(weight, LazyWeight):
            yield name, torch.cat(list(weight.pieces())).to(weight.torch_dtype).view(weight.shape.numpy())
        elif weight is not None:
            yield name, torch.tensor(weight.numpy(), device=DEVICE)
