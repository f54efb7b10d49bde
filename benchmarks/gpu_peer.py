"""transformers at its fastest, in a bare loop that keeps its tokens on the GPU and never waits between steps."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from benchmarks.gpu_cases import Case, Timed


def peer_run(model: Any, case: Case, experts: str, prompts: list[list[int]], compiled: bool) -> Timed:
    ids = torch.tensor(prompts, device=model.device)
    return (
        _decoding(model, ids, case.steps, experts, compiled)
        if case.steps
        else _prefilling(model, ids, experts, compiled)
    )


def _decoding(model: Any, prompts: Tensor, steps: int, experts: str, compiled: bool) -> Timed:
    """With a static cache just long enough for the run."""
    cache = StaticCache(config=model.config, max_cache_len=prompts.shape[1] + steps)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by release
    options = {keyword: cache, "use_cache": True, "logits_to_keep": 1}

    def next_tokens(tokens: Tensor) -> Tensor:
        return model(tokens, **options).logits.argmax(-1)  # type: ignore[no-any-return]

    step = _compiled(next_tokens) if compiled else next_tokens

    @torch.no_grad()
    def run() -> float:
        cache.reset()
        model.set_experts_implementation("grouped_mm")
        tokens = next_tokens(prompts)
        model.set_experts_implementation(experts)
        start = _now(tokens)
        for _ in range(steps):
            tokens = step(tokens)
        return len(prompts) * steps / (_now(tokens) - start)

    return run


def _prefilling(model: Any, prompt: Tensor, experts: str, compiled: bool) -> Timed:
    """It is spared writing a cache."""

    def next_token(tokens: Tensor) -> Tensor:
        return model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)  # type: ignore[no-any-return]

    step = _compiled(next_token) if compiled else next_token

    @torch.no_grad()
    def run() -> float:
        model.set_experts_implementation(experts)
        start = _now(prompt)
        return prompt.numel() / (_now(step(prompt)) - start)

    return run


def _compiled(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    graphed = torch.compile(function, mode="reduce-overhead", dynamic=False)

    def step(tokens: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(tokens).clone()  # the next replay overwrites its output

    return step


def _now(result: Tensor) -> float:
    """Once `result` is ready."""
    result.cpu()
    return time.perf_counter()
