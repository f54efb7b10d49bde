"""A random OLMoE that never touches the disk: as transformers' model, as our engines, and as a float32 reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from moeforge.engines.job import Job
from moeforge.engines.quantize import BLOCK_SIZES, quantize
from moeforge.engines.targets import EXPERT_BITS, TARGETS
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
from moeforge.runtime.triton.backend import DEVICE, TritonBackend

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
        self.spec = architecture.spec
        self._traced = trace(self.checkpoint, self.spec.max_positions)
        self._lowered: dict[str, tuple[Manifest, ir.Graph, dict[str, Tensor]]] = {}

    def engine(self, precision: str, rows: int, context: int) -> Engine:
        """Those of one precision share one copy of the weights."""
        if precision not in self._lowered:
            self._lowered[precision] = self._lower(precision)
        manifest, graph, weights = self._lowered[precision]
        manifest = replace(manifest, dimensions=replace(manifest.dimensions, context=context))
        return Engine(
            Bundle(NOWHERE, manifest), TritonBackend(manifest.dimensions, manifest.plan, graph, weights, rows, {})
        )

    @torch.no_grad()
    def reference_logits(self, precision: str, passages: Sequence[Sequence[int]], last: int) -> Floats:
        """[passages, last, V], from transformers in float32, with the weights rounded as that precision stores them."""
        reference = Reference(self.checkpoint, passages)
        residual = reference.embed()
        for layer, run in reference.layers():
            _round(layer, precision)
            residual, _ = run(residual)
        _round(reference.model.lm_head, precision)
        ends = torch.cat([part[-last:] for part in residual.split([len(tokens) for tokens in passages])])
        return reference.logits(ends).view(len(passages), last, -1).cpu().numpy()

    def _lower(self, precision: str) -> tuple[Manifest, ir.Graph, dict[str, Tensor]]:
        model, size = self._traced.clone(), dimensions_of(self.spec, self.spec.max_positions)
        plan = lower_and_plan(model, Job(NOWHERE, TARGETS["triton"], precision, size, 1, no_progress))
        recipe = Recipe("triton", precision, size.context, 1, {})
        manifest = Manifest("olmoe", Origin(str(NOWHERE), "", ""), recipe, size, plan, [], {}, {}, {})
        return manifest, model.graph, dict(_evaluated(model.graph))


def _round(module: nn.Module, precision: str) -> None:
    for name, weight in module.named_parameters():
        if precision in EXPERT_BITS and weight.ndim > 1 and name != "mlp.gate.weight":
            bits = EXPERT_BITS[precision] if ".experts." in name else 8
            whole = LazyWeight(partial(iter, [weight]), weight.shape, weight.dtype)
            rounded = quantize(whole, bits, max(BLOCK_SIZES), torch.bfloat16)
            (codes,), (scales,) = rounded.codes.pieces(), rounded.scales.pieces()
            weight.copy_(codes * scales.float().repeat_interleave(rounded.block, -1))


def _evaluated(graph: ir.Graph) -> Iterator[tuple[str, Tensor]]:
    for name, value in graph.initializers.items():
        weight = value.const_value
        if isinstance(weight, LazyWeight):
            yield name, torch.cat(list(weight.pieces())).to(weight.torch_dtype).view(weight.shape.numpy())
        elif weight is not None:
            yield name, torch.tensor(weight.numpy(), device=DEVICE)
