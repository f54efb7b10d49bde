"""Makes the reference follow an engine's routing and, when asked, round as its kernels do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from moeforge.runtime.cpu.program import NARROW_LIMIT

Rounding = Callable[[Tensor], Tensor]


def _to_integers(x: Tensor, limit: int) -> Tensor:
    steps = x.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / limit
    return torch.round_(x / steps).mul_(steps)


def _to_17_bits(x: Tensor) -> Tensor:
    """Stands for float32, where two right programs differ by a few of its 24 bits in the order of their sums."""
    return (x.contiguous().view(torch.int32) + 64).bitwise_and_(-128).view(torch.float32)


# For each kind of arithmetic: how a product's input is rounded, and how its output is.
ARITHMETIC: dict[str, tuple[Rounding, Rounding]] = {
    "exact": (lambda x: x, lambda y: y),
    "fp32": (_to_17_bits, lambda y: y),
    "int16": (lambda x: _to_integers(x, 32767), lambda y: y),
    "int12": (lambda x: _to_integers(x, NARROW_LIMIT), lambda y: y),
    "bf16": (lambda x: x.bfloat16().float(),) * 2,
    "fp16": (lambda x: x.half().float(),) * 2,
}


def _redrawn(rounding: Rounding, draw: int) -> Rounding:
    random = torch.Generator().manual_seed(draw)

    def rounded(x: Tensor) -> Tensor:
        signs = torch.randint(2, x.shape[-1:], generator=random).to(x.device) * 2 - 1
        return x + (rounding(x) - x) * signs

    return rounded


class Imitation(TorchFunctionMode):
    """Works on torch's functions, not on modules, so it needs to know nothing of any family."""

    def __init__(self, arithmetic: str, engine_logits: Tensor | None = None, draw: int = 0) -> None:
        """The engine's router logits [N, E] pick the experts. The model's own code says how many, and weighs them.

        Each `draw` but 0 gives the rounding errors random signs of its own.
        """
        super().__init__()
        self._round_input, self._round_output = (
            _redrawn(rounding, draw) if draw else rounding for rounding in ARITHMETIC[arithmetic]
        )
        self._engine_logits = engine_logits
        self._product: Tensor | None = None
        self.router_logits: Tensor | None = None
        self.chosen: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear:
            self._product = self._round_output(func(self._round_input(args[0]), *args[1:], **kwargs or {}))
            return self._product
        if func in (torch.topk, Tensor.topk) and self._engine_logits is not None:
            self.router_logits = self._product
            _, self.chosen = func(self._engine_logits, *args[1:], **kwargs or {})
            return args[0].gather(-1, self.chosen), self.chosen
        return func(*args, **kwargs or {})
