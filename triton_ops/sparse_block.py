"""All of a sparse layer after attention: the output projection, the addition and norm, the router and the experts."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moeforge.triton_ops.experts import experts
from moeforge.triton_ops.folded_router import FoldedRouter, fold_router, project_and_score
from moeforge.triton_ops.gathered_experts import Scores, gathered_experts, suits_gathering
from moeforge.triton_ops.matrix import Matrix
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import add_norm_project, project, suits_matvec
from moeforge.triton_ops.routing import Routing, route

Results = tuple[Tensor, Tensor, Tensor, Tensor]  # the residual stream, its norm, the router's logits, the experts' sum


@dataclass
class SparseBlock:
    output: Matrix
    bias: Tensor | None
    multiplier: float  # of attention's result, as it is added to the residual stream
    gain: Tensor
    epsilon: float
    router: Matrix
    top_k: int
    renormalize: bool
    gate_up: Matrix
    down: Matrix
    _folded_router: FoldedRouter = field(init=False)

    def __post_init__(self) -> None:
        self._folded_router = fold_router(self.router, self.gain, self.output, self.bias, self.multiplier)

    def __call__(self, x: Tensor, residual: Tensor) -> Results:
        """`x` is attention's result."""
        if suits_gathering(len(x), self.top_k, self.router.outputs) and suits_matvec(len(x), self.output):
            return self._in_three_launches(x, residual)
        terms = AddNorm(project(x, self.output, self.bias, x.dtype), residual, self.gain, self.multiplier, self.epsilon)
        total, normed, logits = add_norm_project(terms, x.dtype, self.router, None, torch.float32)
        routing = route(logits, Routing.empty(logits, self.top_k, self.renormalize))
        return total, normed, logits, experts(normed, routing, self.gate_up, self.down)

    def _in_three_launches(self, x: Tensor, residual: Tensor) -> Results:
        total, unscaled = project_and_score(x, self.output, self.bias, self.multiplier, residual, self._folded_router)
        scores = Scores(unscaled, torch.empty_like(unscaled), torch.empty_like(total, dtype=x.dtype))
        hidden, mixed = x.new_empty(len(x), self.top_k, self.down.width), torch.empty_like(total)
        terms = AddNorm(total, None, self.gain, epsilon=self.epsilon)
        routing = Routing.empty(unscaled, self.top_k, self.renormalize)
        gathered_experts(terms, routing, scores, self.gate_up, self.down, hidden, mixed)
        return total, scores.normed, scores.logits, mixed
