"""Who sent a request, which decides how much of another request's KV cache it may reuse."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sender:
    """Senders that have a key in common trust each other, and share any prefix.

    The length of a reused prefix shows in the usage and in the time of an answer, so a stranger could extend a guess
    token by token. A stranger therefore reuses only whole parts: all of the messages, the prompt, or the completion.
    """

    keys: frozenset[Hashable]
    messages_length: int | None = None  # in a chat, the prompt's tokens before the opening of the assistant's turn

    def trusts(self, other: "Sender") -> bool:
        return not self.keys.isdisjoint(other.keys)

    def may_serve(self, other: "Sender") -> bool:
        """A stranger's chat reuses no raw prompt, which could be planted as a guess and watched in the metrics."""
        return self.trusts(other) or self.messages_length is not None or other.messages_length is None

    def yields_to(self, other: "Sender") -> bool:
        """Whether a request of `other` that continues this one may take its place in the cache.

        A raw prompt can end at any token. If a stranger could displace it, its sender would learn that the stranger's
        prompt begins with it.
        """
        return self.trusts(other) or self.messages_length is not None


TRUSTING = Sender(frozenset({"everyone"}))  # the callers in one process, or a server's clients that share prefixes


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of opening tokens that the two have in common."""
    most = min(len(first), len(second))
    return next((at for at in range(most) if first[at] != second[at]), most)
