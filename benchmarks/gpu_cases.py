"""What the GPU benchmark times, and how often."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moeforge.runtime.throughput import DECODE_TOKENS, SHORT_PROMPT_TOKENS, Rate

Timed = Callable[[], float]  # one run, which returns its tokens per second

GRAPH_WARM_UPS = 3  # torch.compile compiles, then records its CUDA graph, then replays it


@dataclass(frozen=True)
class Case:
    rows: int
    prompt: int  # tokens in each row
    steps: int = 0  # of decode. With none, it is the prefill that is timed

    def __str__(self) -> str:
        if not self.steps:
            return f"Prefill of {self.prompt:,}"
        after = f" after {self.prompt:,}" if self.prompt > SHORT_PROMPT_TOKENS else ""
        return f"Decode, {self.rows} row{'s' * (self.rows > 1)}{after}"


@dataclass(frozen=True)
class Method:
    cases: Sequence[Case]
    precisions: Sequence[str]  # ours. transformers has bf16 alone
    checked_positions: int
    warm_ups: int
    repeats: int

    def warm_up(self, run: Timed, is_graphed: bool = False) -> None:
        for _ in range(self.warm_ups * (GRAPH_WARM_UPS if is_graphed else 1)):
            run()

    def rate(self, run: Timed) -> Rate:
        self.warm_up(run)
        return Rate.of([run() for _ in range(self.repeats)])


DECODES = [Case(1, SHORT_PROMPT_TOKENS, DECODE_TOKENS), Case(1, 2000, DECODE_TOKENS)]
DECODES += [Case(rows, SHORT_PROMPT_TOKENS, DECODE_TOKENS) for rows in (16, 64)]
METHOD = Method([*DECODES, Case(1, 512), Case(1, 4096)], ("bf16", "int4"), checked_positions=16, warm_ups=1, repeats=5)
