"""Which request has which row of the cache.

Rows that decode are the first ones, since a step takes adjacent rows. Above them, in any order, lie prompts that are
being prefilled, free rows, and parked rows: those of finished requests, kept for a prompt that begins the same way.
"""

import itertools
from dataclasses import dataclass, field

from moeforge.runtime.backend import Backend
from moeforge.runtime.request import Request
from moeforge.runtime.senders import TRUSTING, Sender, common_length

SHORTEST_REUSE = 16  # tokens; fewer save next to nothing


@dataclass
class _Row:
    owner: Request | None = None
    parked: list[int] = field(default_factory=list)  # the tokens that a finished request left
    parked_at: int = 0  # larger is later, and 0 is free
    stale: int = 0  # positions that an earlier owner wrote
    sender: Sender = TRUSTING
    boundaries: set[int] = field(default_factory=set)  # the lengths of the prefixes that a stranger may reuse

    @property
    def length(self) -> int:
        return self.owner.cached if self.owner else len(self.parked)

    def shared_with(self, request: Request) -> int:
        """How many tokens the request may take from here. Its last is always computed, since its logits are needed."""
        if not request.shares_prefix or (self.owner and not self.owner.shares_prefix):
            return 0
        shared = min(self.length, common_length(self.owner.tokens if self.owner else self.parked, request.tokens))
        if not self.sender.may_serve(request.sender):
            return 0
        if not self.sender.trusts(request.sender):
            shared = max((boundary for boundary in self.boundaries if boundary <= shared), default=0)
        return min(shared, len(request.tokens) - 1)


class Rows:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rows = [_Row() for _ in range(backend.rows)]
        self._clock = itertools.count(1)
        self.decoding: list[Request] = []  # request i has row i
        self.prefilling: list[Request] = []

    def has_room(self) -> bool:
        """Two prompts may finish in either order, and rows cannot change places without a third to go through."""
        unused = len(self._rows) - len(self.decoding) - len(self.prefilling)
        return unused > bool(self.prefilling)

    def index(self, request: Request) -> int:
        return next(index for index, row in enumerate(self._rows) if row.owner is request)

    def seat(self, request: Request) -> None:
        """Gives a row to a new request, with as much of its prompt as the cache holds already."""
        source, shared = self._longest_prefix(request)
        index = self._spare()
        origin = self._rows[source]
        row = _Row(request, sender=request.sender)
        row.boundaries = {request.prompt_length, request.sender.messages_length or request.prompt_length}
        # A chat's next turn takes over its row. A prompt that shares only an opening leaves the rest to its chat.
        continues = origin.sender.yields_to(request.sender)
        if continues:
            row.boundaries |= {boundary for boundary in origin.boundaries if boundary <= shared}
        if shared and not origin.owner and (index == source or (continues and 2 * shared > origin.length)):
            index, row.stale = source, max(origin.stale, origin.length)
        else:
            self._clear(index)
            if shared:
                self._backend.move_row(source, index, shared)
        self._rows[index] = row
        request.cached = request.reused = shared
        self.prefilling.append(request)

    def start_decoding(self, request: Request) -> None:
        place = len(self.decoding)
        if self._rows[place].owner is not request:
            self._vacate(place)
            self._move(self.index(request), place)
        self.prefilling.remove(request)
        self.decoding.append(request)

    def release(self, request: Request) -> None:
        index = self.index(request)
        row = self._rows[index]
        # A NaN would reach the row's next user even through a mask. A row that gave a token holds none.
        sound = not request.error and len(request.tokens) > request.prompt_length
        if sound and request.shares_prefix and request.cached >= SHORTEST_REUSE:
            row.owner, row.parked, row.parked_at = None, request.tokens[: request.cached], next(self._clock)
            row.boundaries.add(request.cached)
        else:
            if request.error:  # a step that failed may have written more than was counted
                row.stale = max(row.stale, len(request.tokens))
            self._clear(index)

        if request in self.prefilling:
            self.prefilling.remove(request)
        elif (last := self.decoding.pop()) is not request:
            self._vacate(index)
            self._move(len(self.decoding), index)
            self.decoding[index] = last

    def _longest_prefix(self, request: Request) -> tuple[int, int]:
        """A row and a length."""
        lengths = [row.shared_with(request) for row in self._rows]
        longest = max(lengths)
        return lengths.index(longest), longest if longest >= SHORTEST_REUSE else 0

    def _spare(self) -> int:
        """The first free row, or else the one that has been parked longest."""
        return min((row.parked_at, index) for index, row in enumerate(self._rows) if not row.owner)[1]

    def _vacate(self, index: int) -> None:
        """Moves a row's content to a spare row, unless nothing is less worth keeping."""
        if self._rows[index].owner or self._rows[index].parked:
            spare = self._spare()
            self._clear(spare)
            if spare != index:
                self._move(index, spare)

    def _move(self, source: int, free: int) -> None:
        row = self._rows[source]
        self._backend.move_row(source, free, row.length)
        self._clear(source)
        row.stale = 0
        self._rows[free] = row

    def _clear(self, index: int) -> None:
        row, self._rows[index] = self._rows[index], _Row()
        if written := max(row.stale, row.length):
            self._backend.clear_row(index, written)
