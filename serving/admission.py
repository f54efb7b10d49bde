"""Decides whether the server has room for another request. Everything here runs on the event loop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from moeforge.runtime.generation import Generation
from moeforge.serving.bodies import MAX_CHOICES
from moeforge.serving.errors import ApiError

LEAST_UNREAD = 4 * MAX_CHOICES  # finished sequences that may wait for their readers, however small the queue


@dataclass(eq=False)
class Admission:
    """One request, from its arrival until its answer has been sent."""

    sequences: int
    drop: Callable[[], None]  # ends the request as if its client had left
    generations: Sequence[Generation] = ()  # once they are prepared

    @property
    def finished(self) -> int:
        return sum(generation.finished for generation in self.generations)


class Admissions:
    """Only sequences that still need the engine fill the queue, so a slow reader keeps nobody out."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._open: list[Admission] = []  # the oldest first

    @property
    def open_sequences(self) -> int:
        return sum(admission.sequences for admission in self._open)

    @contextlib.contextmanager
    def admitted(self, sequences: int, drop: Callable[[], None]) -> Iterator[Admission]:
        """An idle server takes any request, since one that is larger than the queue would otherwise never get in."""
        if sequences > MAX_CHOICES:
            raise ApiError(400, f"The prompts times n make {sequences} choices. Ask for at most {MAX_CHOICES} at once.")
        unfinished = sum(admission.sequences - admission.finished for admission in self._open)
        if unfinished and unfinished + sequences > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._drop_oldest_unread()
        self._open.append(admission := Admission(sequences, drop))
        try:
            yield admission
        finally:
            self._open.remove(admission)

    def _drop_oldest_unread(self) -> None:
        """Bounds the memory that answers hold while they wait for their readers."""
        unread = 0
        for admission in reversed(self._open):
            unread += admission.finished
            if unread > max(LEAST_UNREAD, self._capacity) and admission.finished == admission.sequences:
                admission.drop()
