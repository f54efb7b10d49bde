"""Decides what each step computes: a piece of one prompt, or the next token of every row that decodes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from moeforge.runtime.backend import Backend, Step
from moeforge.runtime.errors import RequestError
from moeforge.runtime.request import Request
from moeforge.runtime.rows import Rows


@dataclass
class _Group:
    """A step looks only at the requests that have begun and at the next one, however many are waiting."""

    waiting: deque[Request]
    begun: list[Request] = field(default_factory=list)

    def drop_finished(self) -> None:
        self.begun = [request for request in self.begun if not request.finished]
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def next_prompt(self, room: bool) -> Request | None:
        """The prompt that is part of the way through its prefill, or else the next one if there is `room`."""
        if self.begun and self.begun[-1].cached < self.begun[-1].prompt_length:
            return self.begun[-1]
        if not (room and self.waiting):
            return None
        self.begun.append(self.waiting[0])
        return self.waiting.popleft()


class Scheduler:
    """Requests that are submitted together are a group, which has one caller.

    A group on its own is served for throughput: its prompts in order and in whole chunks, then all of them decoding.
    Several groups take turns at prefill, `turn` tokens at a time, and a decode step follows each `turn` tokens.
    """

    def __init__(self, backend: Backend, chunk: int, turn: int) -> None:
        self._backend = backend
        self._chunk = chunk
        self._turn = min(turn, chunk)
        self._rows = Rows(backend)
        self._arrivals: deque[_Group] = deque()  # all that other threads touch
        self._groups: list[_Group] = []  # with unfinished requests; the next to take a turn is first
        self._prefilled = 0  # tokens since the last decode step
        self._written = 0  # the most positions that a step has written in any row
        self._in_step = False

    @property
    def rows_in_use(self) -> int:
        return len(self._rows.decoding) + len(self._rows.prefilling)

    def submit(self, requests: Sequence[Request]) -> None:
        """May be called while another thread is in `step`."""
        self._arrivals.append(_Group(deque(requests)))

    def step(self) -> bool:
        """Returns whether there was anything to compute."""
        if self._in_step:
            self._recover()
        self._in_step = True
        busy = self._step()
        self._in_step = False
        return busy

    def _recover(self) -> None:
        """The last step was cut short, by an exception or a fork, so no row can be trusted. Waiting requests go on."""
        for request in (request for group in self._groups for request in group.begun if not request.finished):
            request.fail(RequestError("The engine was interrupted in the middle of this request. Send it again."))
        for row in range(self._backend.rows if self._written else 0):
            self._backend.clear_row(row, self._written)
        self._rows = Rows(self._backend)

    def _step(self) -> bool:
        self._release_finished()
        shared = len(self._groups) > 1
        decode_is_due = shared and self._rows.decoding and self._prefilled >= self._turn
        if not decode_is_due and (request := self._take_turn()):
            self._prefill(request, self._turn if shared else self._chunk)
        elif self._rows.decoding:
            self._prefilled = 0
            self._run(0, self._rows.decoding, 1, repeats=self._decode_repeats())
        else:
            return bool(self._groups)  # those that another thread has just cancelled
        return True

    def _release_finished(self) -> None:
        for request in reversed(self._rows.decoding + self._rows.prefilling):
            if request.finished:
                self._rows.release(request)
        while self._arrivals:
            self._groups.append(self._arrivals[0])  # before it leaves the arrivals, so that no interrupt can lose it
            self._arrivals.popleft()
        for group in self._groups:
            group.drop_finished()
        self._groups = [group for group in self._groups if group.begun or group.waiting]

    def _take_turn(self) -> Request | None:
        """The next prompt of the first group that has a row for it. That group goes to the back."""
        room = self._rows.has_room()
        if not room and not self._rows.prefilling:
            return None
        for place, group in enumerate(self._groups):
            if request := group.next_prompt(room):
                self._groups = [*self._groups[:place], *self._groups[place + 1 :], group]
                return request
        return None

    def _decode_repeats(self) -> bool:
        """Whether the step after this one will decode the same rows, unless a request arrives or ends unforeseen."""
        prompt_is_due = self._rows.prefilling or (
            self._rows.has_room() and any(group.waiting for group in self._groups)
        )
        return not prompt_is_due and all(request.expects_more for request in self._rows.decoding)

    def _prefill(self, request: Request, most: int) -> None:
        if request not in self._rows.prefilling:
            self._rows.seat(request)
        count = min(most, request.prompt_length - request.cached)
        self._prefilled += count
        self._run(self._rows.index(request), [request], count)
        if request.cached == request.prompt_length and not request.finished:
            self._rows.start_decoding(request)

    def _run(self, first_row: int, requests: Sequence[Request], count: int, repeats: bool = False) -> None:
        """A failure ends the requests that it concerns, and no others."""
        step = Step(
            first_row,
            np.array([request.tokens[request.cached : request.cached + count] for request in requests], np.int64),
            np.array([request.cached for request in requests], np.int64),
            detailed=any(request.detailed for request in requests),
            draws=tuple(request.draw for request in requests),
            needs_logits=any(request.needs_logits for request in requests),
            repeats=repeats,
        )
        self._written = max(self._written, *(request.cached + count for request in requests))
        try:
            outputs = dict(self._backend.run(step))
        except Exception as error:
            for request in requests:
                request.fail(error)
            return
        tokens = outputs.pop("tokens", None)
        for row, request in enumerate(requests):
            detailed = request.detailed
            request.cached += count
            try:
                if detailed:
                    request.record(
                        {name: each.reshape(len(requests), count, -1)[row] for name, each in outputs.items()}
                    )
                if request.cached < len(request.tokens):
                    continue
                if tokens is not None and request.draw:
                    request.accept(int(tokens[row]), outputs["logits"][row, -1] if request.needs_logits else None)
                else:
                    request.advance(outputs["logits"][row, -1])
            except Exception as error:
                request.fail(error)
