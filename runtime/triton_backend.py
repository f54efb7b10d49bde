"""The step interface on our own kernels. Decode is replayed from a CUDA graph for each number of rows."""

from collections.abc import Callable, Mapping
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.runtime.backend import Floats, Step, cache_names
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.compatibility import expect_memory
from moeforge.runtime.errors import BundleError
from moeforge.runtime.gpu_backend import capacity
from moeforge.runtime.manifest import Manifest
from moeforge.runtime.triton_program import Past, TritonProgram
from moeforge.runtime.weight_file import map_weights
from moeforge.triton_ops.launching import INTERPRETED

DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's bfloat16 arithmetic is wrong, so there those weights are widened.
HALVES = {"bf16": torch.float32 if INTERPRETED else torch.bfloat16, "fp16": torch.float16}
STORED_TYPES = {"FLOAT": torch.float32, "BFLOAT16": torch.bfloat16, "FLOAT16": torch.float16, "INT8": torch.int8}
SPARE_BYTES = 10**9  # for kernels, CUDA graphs, cuBLAS's workspaces and the gaps in torch's allocator

Outputs = dict[str, Tensor]


def load_triton_backend(bundle: Bundle, max_rows: int) -> "TritonBackend":
    rows = max_rows if INTERPRETED else min(max_rows, _rows_that_fit(bundle))
    graph = ir.load(bundle.folder / bundle.manifest.plan.graph).graph
    weights = {
        name: torch.from_numpy(raw.data).view(STORED_TYPES[raw.dtype]).view(raw.shape)
        for name, raw in map_weights(bundle.folder).items()
    }
    return TritonBackend(bundle.manifest, graph, weights, rows)


def _rows_that_fit(bundle: Bundle) -> int:
    if not torch.cuda.is_available():
        raise BundleError(
            f"{bundle.folder} runs on torch, and torch {torch.__version__} cannot use this GPU. "
            "Install a build of torch for CUDA, or build with `--target auto`."
        )
    torch.cuda.empty_cache()
    free, needs = torch.cuda.mem_get_info()[0], bundle.manifest.plan.gpu
    assert needs is not None
    expect_memory(bundle, free, "the GPU's free memory is")
    return 1 + max(0, free - needs.memory_bytes - SPARE_BYTES) // needs.row_bytes


class TritonBackend:
    @torch.inference_mode(False)  # or a caller's mode would make buffers that only that mode may update
    def __init__(self, manifest: Manifest, graph: ir.Graph, weights: Mapping[str, Tensor], rows: int) -> None:
        assert manifest.plan.gpu is not None
        self.rows, self._size = rows, manifest.dimensions
        half, size = HALVES[manifest.plan.gpu.half], self._size
        placed = {name: w.to(DEVICE, half if w.dtype == torch.bfloat16 else w.dtype) for name, w in weights.items()}
        self._program = TritonProgram(graph, placed, half)
        shape = (2 * size.layers, rows, size.kv_heads, capacity(size.context), size.head_size)
        self._caches = torch.zeros(shape, dtype=half, device=DEVICE)

        # Lengths and then tokens, in one buffer so that one copy brings both.
        length = rows + max(rows, manifest.plan.chunk)
        self._staged = torch.zeros(length, dtype=torch.int64, pin_memory=not INTERPRETED)
        self._integers = torch.zeros(length, dtype=torch.int64, device=DEVICE)
        self._graphs = None if INTERPRETED else CudaGraphs()

    def run(self, step: Step) -> dict[str, Floats]:
        rows, tokens = step.input_ids.shape
        staged = self._staged.numpy()
        staged[:rows], staged[self.rows : self.rows + rows * tokens] = step.past_lengths, step.input_ids.ravel()
        self._integers.copy_(self._staged, non_blocking=True)  # done before the next step, since this one waits

        shapes = step.output_shapes(self._size)
        enqueue = partial(self._enqueue, step, tuple(shapes))
        if self._graphs and tokens == 1 and step.first_row == 0:
            outputs = self._graphs.replay((rows, step.detailed), enqueue)
        else:
            outputs = enqueue()
        # torch keeps pinned memory for reuse, which suits each step's last logits but not a whole prompt's.
        pinned = not (INTERPRETED or step.detailed)
        return {
            name: torch.empty(shape, dtype=torch.float32, pin_memory=pinned).copy_(outputs[name].view(shape)).numpy()
            for name, shape in shapes.items()
        }

    def move_row(self, source: int, destination: int, length: int) -> None:
        self._caches[:, destination, :, :length] = self._caches[:, source, :, :length]

    def clear_row(self, row: int, length: int) -> None:
        self._caches[:, row, :, :length] = 0

    def _enqueue(self, step: Step, wanted: tuple[str, ...]) -> Outputs:
        rows, tokens = step.input_ids.shape
        caches = self._caches[:, step.first_row : step.first_row + rows]
        inputs = {
            "input_ids": self._integers[self.rows :][: rows * tokens],
            "past_lengths": Past(self._integers[:rows], is_empty=tokens > 1 and not step.past_lengths.any()),
            "logit_positions": slice(None) if step.detailed else slice(tokens - 1, None, tokens),
        }
        return self._program.run(inputs | dict(zip(cache_names(self._size.layers), caches, strict=True)), wanted)


class CudaGraphs:
    """They share their working memory, so the outputs of one last only until the next is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, Outputs]] = {}

    def replay(self, key: object, enqueue: Callable[[], Outputs]) -> Outputs:
        """Captures `enqueue` if the `key` is new. Running it twice must be the same as running it once."""
        if key not in self._captured:
            self._captured[key] = self._capture(enqueue)
        graph, outputs = self._captured[key]
        graph.replay()
        return outputs

    @torch.inference_mode(False)  # a capture makes state in torch that later captures, in any mode, update
    def _capture(self, enqueue: Callable[[], Outputs]) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        # A first run compiles the kernels and gives cuBLAS a workspace for this stream, which a capture may not.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            enqueue()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return graph, enqueue()
