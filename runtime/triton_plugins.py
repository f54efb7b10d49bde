"""`TopKRoute` and `Experts` as plugins of mainline TensorRT. Importing this registers them.

TensorRT reads the signatures below, and calls the functions from Python each time that it queues a step.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import tensorrt as trt
import tensorrt.plugin as trtp
import torch
from tensorrt.plugin import Tensor, TensorDesc

from moeforge.triton_ops.experts import Workspace, expert_matrices, experts
from moeforge.triton_ops.routing import Routing, route

TYPES = {
    trt.float32: torch.float32,
    trt.float16: torch.float16,
    trt.bfloat16: torch.bfloat16,
    trt.int8: torch.int8,
    trt.int32: torch.int32,
}

# A plugin may not allocate while a CUDA graph is captured, and these have no workspace. So ours is all outputs.
WorkspaceDescs = tuple[TensorDesc, TensorDesc, TensorDesc, TensorDesc]


def describe_route(logits: TensorDesc, top_k: int, renormalize: int) -> tuple[TensorDesc, TensorDesc]:
    shape = (logits.shape_expr[0], top_k)
    return trtp.from_shape_expr(shape, trt.float32), trtp.from_shape_expr(shape, trt.int32)


def run_route(logits: Tensor, top_k: int, renormalize: int, outputs: tuple[Tensor, Tensor], stream: int) -> None:
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        route(_view(logits), Routing(_view(outputs[0]), _view(outputs[1]), logits.shape[1], top_k, bool(renormalize)))


def describe_experts(
    x: TensorDesc, shares: TensorDesc, chosen: TensorDesc, gate_up: TensorDesc, down: TensorDesc
) -> WorkspaceDescs:
    (tokens, size), top_k = x.shape_expr, chosen.shape_expr[1]
    count, both, _ = gate_up.shape_expr
    return (
        trtp.from_shape_expr((tokens, size), trt.float32),
        trtp.from_shape_expr((tokens, top_k, both // 2), x.dtype),
        trtp.from_shape_expr((tokens, top_k, size), x.dtype),
        trtp.from_shape_expr((count, tokens + 1), trt.int32),
    )


def describe_quantized_experts(
    x: TensorDesc,
    shares: TensorDesc,
    chosen: TensorDesc,
    gate_up: TensorDesc,
    down: TensorDesc,
    gate_up_scales: TensorDesc,
    down_scales: TensorDesc,
) -> WorkspaceDescs:
    """A plugin of its own, since one has a fixed number of inputs."""
    return describe_experts(x, shares, chosen, gate_up, down)


def run_experts(
    x: Tensor, shares: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor, outputs: tuple[Tensor], stream: int
) -> None:
    _run_experts((x, shares, chosen, gate_up, down), outputs, stream)


def run_quantized_experts(
    x: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    outputs: tuple[Tensor],
    stream: int,
) -> None:
    _run_experts((x, shares, chosen, gate_up, down, gate_up_scales, down_scales), outputs, stream)


def _run_experts(inputs: Sequence[Tensor], outputs: Sequence[Tensor], stream: int) -> None:
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        x, shares, chosen, *weights = map(_view, inputs)
        routing = Routing(shares, chosen, len(weights[0]), chosen.shape[1])
        experts(x, routing, *expert_matrices(*weights), Workspace(*map(_view, outputs)))


def _view(tensor: Tensor) -> torch.Tensor:
    """By way of bytes, because TensorRT's own conversion refuses bfloat16 and may wait for the stream."""
    dtype = TYPES[tensor.dtype]
    return _bytes_at(tensor.data_ptr, tensor.numel() * dtype.itemsize).view(dtype).view(*tensor.shape)


def _bytes_at(address: int, size: int) -> torch.Tensor:
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


for name, describe, run in (
    ("TopKRoute", describe_route, run_route),
    ("Experts", describe_experts, run_experts),
    ("QuantizedExperts", describe_quantized_experts, run_quantized_experts),
):
    trtp.register(f"moeforge::{name}")(describe)
    trtp.impl(f"moeforge::{name}")(run)
