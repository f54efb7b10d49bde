"""Gives requests their cache rows, and advances them one step at a time."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from moeforge.runtime.backend import Backend, Floats, Step


class Request:
    """A row's tokens, and the rule for continuing them."""

    detailed = False

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = list(prompt)
        self.cached = 0  # how many of the tokens the cache holds
        self.finished = False

    def record(self, outputs: Mapping[str, Floats]) -> None:
        """A detailed request is shown its outputs of each step, each [T, ...]."""

    def advance(self, logits: Floats) -> None:
        """Given the logits after the last token, appends another token or finishes."""
        raise NotImplementedError


class Scheduler:
    """Request i of `_running` owns cache row i, so that those which decode together are adjacent."""

    def __init__(self, backend: Backend, chunk: int) -> None:
        self._backend = backend
        self._chunk = chunk
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> None:
        """Prefills a whole waiting prompt if a row is free, and otherwise decodes every running row."""
        self._release_finished()
        if self._waiting and len(self._running) < self._backend.rows:
            self._prefill(self._waiting.popleft())
        elif self._running:
            self._run(0, self._running, 1)

    def _prefill(self, request: Request) -> None:
        if request.finished:  # cancelled while it waited
            return
        self._running.append(request)
        length = len(request.tokens)
        while request.cached < length:
            self._run(len(self._running) - 1, [request], min(self._chunk, length - request.cached))

    def _run(self, first_row: int, requests: Sequence[Request], count: int) -> None:
        step = Step(
            first_row,
            np.array([request.tokens[request.cached : request.cached + count] for request in requests], np.int64),
            np.array([request.cached for request in requests], np.int64),
            detailed=any(request.detailed for request in requests),
        )
        outputs = self._backend.run(step)
        for row, request in enumerate(requests):
            request.cached += count
            if request.detailed:
                request.record({name: array.reshape(len(requests), count, -1)[row] for name, array in outputs.items()})
            if request.cached == len(request.tokens):
                request.advance(outputs["logits"][row, -1])

    def _release_finished(self) -> None:
        for row in reversed(range(len(self._running))):
            if not self._running[row].finished:
                continue
            self._backend.clear_row(row, self._running[row].cached)
            last = self._running.pop()
            if row < len(self._running):
                self._backend.move_row(len(self._running), row, last.cached)
                self._backend.clear_row(len(self._running), last.cached)
                self._running[row] = last
