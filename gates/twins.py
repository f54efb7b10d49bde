"""Two references that follow an engine through its layers, with the bundle's rounded weights and the engine's routing.

twin   what the engine should give
noisy  the twin with its arithmetic rounded like the engine's: how far a right engine may be from the twin
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from moeforge.export.spec import DecoderSpec, SparseSpec
from moeforge.gates.imitation import Imitation
from moeforge.gates.reference import LayerFunction
from moeforge.runtime.backend import Floats

Columns = dict[str, Tensor]  # each with a row for every position


class Twins:
    def __init__(
        self, embedded: Tensor, evidence: Mapping[str, Floats], spec: DecoderSpec, arithmetic: str, draws: int
    ) -> None:
        """`evidence` holds the engine's probes and router logits for the same positions."""
        self.twin = embedded  # [N, D]
        self.noisy = [embedded] * draws
        seen = {name: torch.from_numpy(array).to(embedded.device) for name, array in evidence.items()}
        sparse = iter(seen["router_logits"].chunk(len(spec.sparse_layers), dim=1) if spec.sparse_layers else ())
        self._routers = [next(sparse) if isinstance(layer.mlp, SparseSpec) else None for layer in spec.layers]
        self._probes = seen["probes"].view(len(embedded), len(spec.layers), 2, -1)
        self._arithmetic = arithmetic
        self._by_layer: list[Columns] = []

    def pass_through(self, run: LayerFunction) -> None:
        """Takes the next layer, which must hold the bundle's weights."""
        index = len(self._by_layer)
        with Imitation("exact", self._routers[index]) as exact:
            self.twin, twin_probes = run(self.twin)
        noisy_probes = []
        for draw, noisy in enumerate(self.noisy):
            with Imitation(self._arithmetic, self._routers[index], draw) as rounded:
                self.noisy[draw], probes = run(noisy)
            noisy_probes.append(probes)
        self._by_layer.append(
            distances(self._probes[:, index], twin_probes, torch.stack(noisy_probes)) | _routing(exact, rounded)
        )

    def columns(self, *later: Columns) -> Columns:
        """What the layers so far have shown, side by side, and then what any `later` sites have."""
        parts, names = [*self._by_layer, *later], {name for part in self._by_layer for name in part}
        return {name: torch.cat([part[name] for part in parts if name in part], 1) for name in names}


def distances(engine: Tensor, twin: Tensor, noisy: Tensor) -> Columns:
    """[N, sites, width] each, and that for each draw of `noisy` -> [N, sites]. Noise is their root mean square."""
    size = twin.norm(dim=-1).clamp(min=torch.finfo(twin.dtype).tiny)
    noise = (noisy - twin).norm(dim=-1).square().mean(0).sqrt()
    return {"error": (engine - twin).norm(dim=-1) / size, "noise": noise / size}


def _routing(exact: Imitation, rounded: Imitation) -> Columns:
    chosen, logits = exact.chosen, exact.router_logits
    if chosen is None:
        return {}
    assert logits is not None
    assert rounded.router_logits is not None
    best_left_out = logits.scatter(1, chosen, -torch.inf).amax(1, keepdim=True)
    return {
        "chosen": chosen.unsqueeze(1),
        "flip_margin": best_left_out - logits.gather(1, chosen).amin(1, keepdim=True),
        "router_noise": (rounded.router_logits - logits).abs().amax(1, keepdim=True),
    }
