"""The step interface on our own kernels.

Steps are replayed from CUDA graphs, and choose their tokens on the GPU. So the next decode step needs nothing from the
host, and is queued before this one's tokens have come back.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeforge.runtime.backend import Step, cache_names
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.compatibility import expect_memory
from moeforge.runtime.errors import BundleError
from moeforge.runtime.manifest import Dimensions, Plan
from moeforge.runtime.triton.cuda_graphs import CudaGraphs, Outputs, bucket
from moeforge.runtime.triton.program import TritonProgram
from moeforge.runtime.triton.step_inputs import StepInputs, StepSize
from moeforge.runtime.weight_file import map_weights
from moeforge.triton_ops.launching import INTERPRETED, tiles
from moeforge.triton_ops.sampling import choose_tokens
from moeforge.triton_ops.tuning import Tuning

DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's bfloat16 arithmetic is wrong, so there those weights are widened.
HALVES = {"bf16": torch.float32 if INTERPRETED else torch.bfloat16, "fp16": torch.float16}
STORED_TYPES = {"FLOAT": torch.float32, "BFLOAT16": torch.bfloat16, "FLOAT16": torch.float16, "INT8": torch.int8}
SPARE_BYTES = 10**9  # for kernels, CUDA graphs, cuBLAS's workspaces and the gaps in torch's allocator
PAGE_SIZE = 128
TILINGS = "tilings.json"  # the name of a GPU -> what was chosen on it


def load_triton_backend(bundle: Bundle, max_rows: int) -> "TritonBackend":
    rows = max_rows if INTERPRETED else min(max_rows, _rows_that_fit(bundle))
    tilings = json.loads(bundle.read(TILINGS)) if TILINGS in bundle.manifest.files else {}
    choices = {} if INTERPRETED else tilings.get(torch.cuda.get_device_name(), {})
    return open_backend(bundle.folder, bundle.manifest.dimensions, bundle.manifest.plan, rows, choices)


def open_backend(folder: Path, size: Dimensions, plan: Plan, rows: int, choices: Mapping[str, str]) -> "TritonBackend":
    weights = {
        name: torch.from_numpy(raw.data).view(STORED_TYPES[raw.dtype]).view(raw.shape)
        for name, raw in map_weights(folder).items()
    }
    return TritonBackend(size, plan, ir.load(folder / plan.graph).graph, weights, rows, choices)


def _rows_that_fit(bundle: Bundle) -> int:
    if not torch.cuda.is_available():
        raise BundleError(
            f"{bundle.folder} runs on torch, and torch {torch.__version__} cannot use this GPU. "
            "Install a build of torch for CUDA, or build with `--target auto`."
        )
    expect_memory(bundle, free_bytes(), "the GPU's free memory is")
    return max(1, rows_with_room(bundle.manifest.plan))


def rows_with_room(plan: Plan) -> int:
    assert plan.gpu is not None
    return max(0, 1 + (free_bytes() - plan.gpu.memory_bytes - SPARE_BYTES) // plan.gpu.row_bytes)


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@dataclass(frozen=True)
class Queued:
    """A step that the GPU has been given, and the host memory that its outputs will arrive in."""

    outputs: Outputs
    done: torch.cuda.Event | None

    def wait(self) -> dict[str, NDArray[Any]]:
        if self.done:
            self.done.synchronize()
        return {name: output.numpy() for name, output in self.outputs.items()}


class TritonBackend:
    @torch.inference_mode(False)  # or a caller's mode would make buffers that only that mode may update
    def __init__(
        self,
        size: Dimensions,
        plan: Plan,
        graph: ir.Graph,
        weights: Mapping[str, Tensor],
        rows: int,
        choices: Mapping[str, str],
    ) -> None:
        assert plan.gpu is not None
        self.rows, self._size, self._chunk, half = rows, size, plan.chunk, HALVES[plan.gpu.half]
        placed = {name: w.to(DEVICE, half if w.dtype == torch.bfloat16 else w.dtype) for name, w in weights.items()}
        self._program = TritonProgram(graph, placed, half)

        row_pages = tiles(size.context, PAGE_SIZE)
        shape = (2 * size.layers, rows, row_pages, size.kv_heads, PAGE_SIZE, size.head_size)
        self._caches = torch.empty(shape, dtype=half, device=DEVICE)
        self._pools = dict(zip(cache_names(size.layers), self._caches.flatten(1, 2), strict=True))
        pages = torch.arange(rows * row_pages, dtype=torch.int32, device=DEVICE).view(rows, row_pages)
        self._inputs = StepInputs(StepSize(max(rows, self._chunk), rows), pages)
        self.retune(choices)

    def retune(self, choices: Mapping[str, str]) -> None:
        """Later steps use these tilings."""
        self.tuning = Tuning(choices)
        self._graphs = None if INTERPRETED else CudaGraphs()
        self._ahead: tuple[Step, Queued] | None = None  # the step that is likely to be asked for next

    def run(self, step: Step) -> dict[str, NDArray[Any]]:
        ahead, self._ahead = self._ahead, None
        queued = ahead[1] if ahead and _computes_the_same(ahead[0], step) else self._queue(step, upload=True)
        runs_ahead = step.repeats and not step.detailed and all(step.draws)
        following = self._queue(step, upload=False) if runs_ahead else None
        outputs = queued.wait()
        if following:
            tokens = outputs["tokens"][:, None].astype(np.int64)
            self._ahead = replace(step, input_ids=tokens, past_lengths=step.past_lengths + 1), following
        return outputs

    def move_row(self, source: int, destination: int, length: int) -> None:
        self._ahead, pages = None, tiles(length, PAGE_SIZE)
        self._caches[:, destination, :pages] = self._caches[:, source, :pages]

    def clear_row(self, row: int, length: int) -> None:
        """There is nothing to zero: the kernels load no position past a row's length."""
        self._ahead = None

    def _queue(self, step: Step, upload: bool) -> Queued:
        """Without `upload`, its inputs are those that the decode step before it leaves."""
        rows, length = step.input_ids.shape
        if length == 1:
            size = StepSize(*[min(bucket(rows), self.rows)] * 2)
        else:
            size = StepSize(max(length, min(bucket(length), self._chunk)) * rows, rows)
        shapes = step.output_shapes(self._size)
        enqueue, key = partial(self._enqueue, size, step.detailed, tuple(shapes)), (size, step.detailed)
        # Neither a graph nor torch's store of pinned memory should keep a whole prompt's logits.
        graphs = self._graphs if size.is_decode or not step.detailed else None
        if graphs is not None and key not in graphs:
            self._inputs.upload(step, size)
            graphs.capture(key, enqueue)
        if upload:
            self._inputs.upload(step, size)
        outputs = enqueue() if graphs is None else graphs.replay(key)

        wanted = {"tokens": self._inputs.token_ids[:rows]}
        if step.detailed or step.needs_logits:
            count = rows * length if step.detailed else rows
            wanted |= {name: outputs[name][:count].view(shape) for name, shape in shapes.items()}
        copies = {name: _copy_to_host(output, pinned=isinstance(graphs, CudaGraphs)) for name, output in wanted.items()}
        return Queued(copies, None if INTERPRETED else torch.cuda.current_stream().record_event())

    def _enqueue(self, size: StepSize, detailed: bool, wanted: tuple[str, ...]) -> Outputs:
        inputs = self._inputs
        given = {"input_ids": inputs.token_ids[: size.tokens], "past_lengths": inputs.batch(size), **self._pools}
        last = None if size.is_decode else inputs.last_tokens(size)
        with self.tuning.applied():
            outputs = self._program.run(given, wanted, None if detailed else last)
        logits = outputs["logits"].index_select(0, last) if detailed and last is not None else outputs["logits"]
        choose_tokens(logits, inputs.draws(size), inputs.token_ids)
        return outputs


def _computes_the_same(one: Step, other: Step) -> bool:
    return (
        (one.first_row, one.detailed, one.draws, one.needs_logits)
        == (other.first_row, other.detailed, other.draws, other.needs_logits)
        and np.array_equal(one.input_ids, other.input_ids)
        and np.array_equal(one.past_lengths, other.past_lengths)
    )


def _copy_to_host(tensor: Tensor, pinned: bool) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned).copy_(tensor, non_blocking=pinned)
