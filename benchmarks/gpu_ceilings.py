"""What the hardware allows: its measured rates, and the tokens per second that they leave a model."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moeforge.engines.footprint import take_census, weight_bytes
from moeforge.export.spec import DecoderSpec

BATCH, REPEATS = 10, 5
ITEM_BYTES = 2


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    def tokens_per_second(self, spec: DecoderSpec, precision: str, rows: int, tokens: int, past: int) -> float:
        """Of one step that reads each weight it needs once. Tokens are taken to choose their experts evenly.

        Past the last attention, only each row's last token is computed.
        """
        census, mlp, count = take_census(spec), spec.sparse_layers[0], rows * tokens
        chosen = census.experts * mlp.top_k / mlp.experts
        layers, passed_over = len(spec.layers), 1 - mlp.top_k / mlp.experts
        reached = round(census.experts / layers * (layers - (layers - 1) * passed_over**count - passed_over**rows))
        weights = replace(census, total=round(census.active - chosen) + reached, experts=reached)
        read = (
            weight_bytes(weights, precision, "triton") + ITEM_BYTES * rows * (past + tokens) * census.cache_per_position
        )
        attention = 2 * layers * spec.heads * spec.head_size * (past + (tokens + 1) / 2)
        only_last = census.embeddings + chosen / layers + spec.hidden * (spec.heads * spec.head_size + mlp.experts)
        products = count * (census.active - only_last + attention) + rows * only_last
        return count / max(read / self.bytes_per_second, 2 * products / self.flops)


def measure_ceilings(device: str, side: int) -> Ceilings:
    """A copy of 16 square matrices, counting bytes read and written, and the product of two. All random, in bf16."""
    source = torch.randn(16, side, side, dtype=torch.bfloat16, device=device)
    destination = torch.empty_like(source)
    copy = _seconds(lambda: destination.copy_(source))
    product = _seconds(lambda: torch.mm(source[0], source[1].T, out=destination[0]))
    return Ceilings(2 * source.nbytes / copy, 2 * side**3 / product)


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        [work() for _ in range(BATCH)][-1].view(-1)[0].item()  # which waits for the GPU
        times.append((time.perf_counter() - start) / BATCH)
    return statistics.median(times[1:])
