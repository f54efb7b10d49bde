"""CUDA graphs, which replay all of a step's launches for the cost of one."""

from collections.abc import Callable

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
WIDEST_BUCKET = 128


def bucket(size: int) -> int:
    """The size of step that runs one of this size, so that few graphs serve all. It is at most a quarter larger."""
    width = min(WIDEST_BUCKET, 1 << max(0, size.bit_length() - 3))
    return -(-size // width) * width


class CudaGraphs:
    """They share their working memory, so the outputs of one last only until the next is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, Outputs]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._captured

    @torch.inference_mode(False)  # a capture makes state in torch that later captures, in any mode, update
    def capture(self, key: object, enqueue: Callable[[], Outputs]) -> None:
        """Also runs `enqueue` once."""
        # That compiles the kernels and gives cuBLAS a workspace for this stream, which a capture may not.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            enqueue()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = enqueue()
        self._captured[key] = graph, outputs

    def replay(self, key: object) -> Outputs:
        graph, outputs = self._captured[key]
        graph.replay()
        return outputs
