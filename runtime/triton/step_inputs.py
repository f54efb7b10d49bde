"""A step's inputs on the GPU. They keep their addresses, as CUDA graphs need, and one copy brings them all."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeforge.runtime.backend import Draw, Step
from moeforge.triton_ops.paged_cache import Batch
from moeforge.triton_ops.sampling import Draws

LIKELIEST = Draw(inverse_temperature=0.0, top_k=None, top_p=1.0, seed=0)
EVERY_TOKEN = 2**31 - 1  # as a top-k


class StepSize(NamedTuple):
    """With its padding."""

    tokens: int
    sequences: int

    @property
    def is_decode(self) -> bool:
        return self.tokens == self.sequences


class StepInputs:
    def __init__(self, most: StepSize, pages: Tensor) -> None:
        """`pages` has each row's pages in order."""
        fields = {
            "seeds": (torch.int64, most.sequences),
            **dict.fromkeys(("token_ids", "positions", "sequences"), (torch.int32, most.tokens)),
            **dict.fromkeys(
                ("query_starts", "last_tokens", "last_positions", "top_ks"), (torch.int32, most.sequences + 1)
            ),
            **dict.fromkeys(("inverse_temperatures", "top_ps"), (torch.float32, most.sequences)),
        }
        sizes = [-(-count * dtype.itemsize // 16) * 16 for dtype, count in fields.values()]  # aligned, as Triton likes
        self._staged = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=pages.is_cuda)
        self._placed = torch.zeros_like(self._staged, device=pages.device)

        def views(memory: Tensor) -> dict[str, Tensor]:
            return {name: part.view(fields[name][0]) for name, part in zip(fields, memory.split(sizes), strict=True)}

        self._host = {name: view.numpy() for name, view in views(self._staged).items()}
        self._device = views(self._placed)
        self._pages, self._page_table = pages, pages.clone()
        self.token_ids = self._device["token_ids"]  # after a step, the tokens that it chose come first

    def upload(self, step: Step, size: StepSize) -> None:
        """The upload before this one must have ended, which it has if its step has."""
        rows, length = step.input_ids.shape
        count, host = rows * length, self._host
        host["token_ids"][:count], host["token_ids"][count : size.tokens] = step.input_ids.ravel(), 0
        host["positions"][:count] = (step.past_lengths[:, None] + np.arange(length)).ravel()
        host["positions"][count : size.tokens] = 0
        host["sequences"][:count], host["sequences"][count : size.tokens] = np.arange(rows).repeat(length), -1
        host["query_starts"][: size.sequences + 1] = np.minimum(np.arange(size.sequences + 1) * length, count)
        host["last_tokens"][:rows] = np.arange(length - 1, count, length)
        host["last_positions"][:rows] = step.past_lengths + length - 1

        draws = [draw or LIKELIEST for draw in step.draws] + [LIKELIEST] * (size.sequences - len(step.draws))
        host["inverse_temperatures"][: size.sequences] = [draw.inverse_temperature for draw in draws]
        host["top_ks"][: size.sequences] = [min(draw.top_k or EVERY_TOKEN, EVERY_TOKEN) for draw in draws]
        host["top_ps"][: size.sequences] = [draw.top_p for draw in draws]
        host["seeds"][: size.sequences] = [draw.seed for draw in draws]

        self._placed.copy_(self._staged, non_blocking=True)
        self._page_table[:rows] = self._pages[step.first_row : step.first_row + rows]

    def batch(self, size: StepSize) -> Batch:
        device, table = self._device, self._page_table[: size.sequences]
        positions, sequences = device["positions"][: size.tokens], device["sequences"][: size.tokens]
        return Batch(positions, sequences, device["query_starts"], table, table.shape[1])

    def last_tokens(self, size: StepSize) -> Tensor:
        return self._device["last_tokens"][: size.sequences]

    def draws(self, size: StepSize) -> Draws:
        """Choosing advances their positions. In decode those are the batch's own, ready for the next step."""
        device = self._device
        positions = device["positions" if size.is_decode else "last_positions"]
        return Draws(device["inverse_temperatures"], device["top_ks"], device["top_ps"], device["seeds"], positions)
