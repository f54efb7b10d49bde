"""Attention's output projection and the router after it, in one kernel for few tokens.

But for the norm's scale, a router's logits are linear in attention's result and in the residual stream. So they are
a few more outputs of the projection, and need not wait for it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, tiles
from moeforge.triton_ops.matrix import Matrix, dequantize
from moeforge.triton_ops.matvec import Shape, load_tile, tile_shape
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import project_rows
from moeforge.triton_ops.tuning import MATVEC_TILINGS, tuned


class FoldedRouter(NamedTuple):
    """The unscaled logits are `of_attended @ attended + of_residual @ residual + bias`, all in float32."""

    of_attended: Matrix  # [E, H*S]
    of_residual: Matrix  # [E, D]
    bias: Tensor | None  # [E]


def fold_router(router: Matrix, gain: Tensor, output: Matrix, bias: Tensor | None, multiplier: float) -> FoldedRouter:
    gained = router.stored.double() * gain  # float64, which no setting of torch can turn into TF32
    of_attended = multiplier * gained @ dequantize(output, torch.float32).double()
    folded_bias = None if bias is None else (multiplier * gained @ bias.double()).float()
    return FoldedRouter(Matrix.of_floats(of_attended.float()), Matrix.of_floats(gained.float()), folded_bias)


def project_and_score(
    attended: Tensor, output: Matrix, bias: Tensor | None, multiplier: float, residual: Tensor, router: FoldedRouter
) -> tuple[Tensor, Tensor]:
    """`residual + multiplier * (attended @ output.T + bias)`, and the router's unscaled logits of that sum."""
    total, scores = torch.empty_like(residual), residual.new_empty(len(residual), router.of_residual.outputs)
    tiling = tuned("output", output, MATVEC_TILINGS)
    shape = tile_shape(output, tiling)
    attended_shape, residual_shape = (tile_shape(part, tiling)._replace(rows=1) for part in router[:2])
    launch(
        _project_and_score,
        (len(attended), scores.shape[1] + tiles(output.outputs, shape.rows)),
        *(AddNorm(attended, None, None), output, shape, bias, multiplier, AddNorm(residual, None, None), total),
        *(router.of_attended, attended_shape, router.of_residual, residual_shape, router.bias, scores),
        num_warps=tiling.num_warps,
    )
    return total, scores


@jit
def _project_and_score(
    attended: AddNorm,
    output: Matrix,
    shape: Shape,
    bias: tl.tensor,
    multiplier: tl.constexpr,
    residual: AddNorm,
    total: tl.tensor,
    of_attended: Matrix,
    attended_shape: Shape,
    of_residual: Matrix,
    residual_shape: Shape,
    router_bias: tl.tensor,
    scores: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    """Of one token: the first programs score an expert each, and the others compute a few channels of the sum."""
    token, experts = tl.program_id(0), of_residual.outputs
    if tl.program_id(1) < experts:
        expert = tl.program_id(1) + tl.arange(0, 1)
        first, second = (
            load_tile(of_attended, attended_shape, expert, 0),
            load_tile(of_residual, residual_shape, expert, 0),
        )
        await_inputs(overlap)
        score = project_rows(attended, token, of_attended, attended_shape, expert, first)[0]
        score += project_rows(residual, token, of_residual, residual_shape, expert, second)[0]
        if router_bias is not None:
            score += tl.load(router_bias + expert)
        tl.store(scores + token * experts + expert, score)
    else:
        channel = (tl.program_id(1) - experts) * shape.rows + tl.arange(0, shape.rows)
        rows = tl.minimum(channel, output.outputs - 1)
        tile = load_tile(output, shape, rows, 0)
        await_inputs(overlap)
        before = tl.load(residual.update + token * output.outputs + rows)
        sums = project_rows(attended, token, output, shape, rows, tile)[0]
        if bias is not None:
            sums += tl.load(bias + rows)
        tl.store(total + token * output.outputs + channel, before + multiplier * sums, channel < output.outputs)
