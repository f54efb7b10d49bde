"""What the scheduler advances."""

from collections.abc import Mapping, Sequence

from moeforge.runtime.backend import Draw, Floats
from moeforge.runtime.senders import TRUSTING, Sender


class Request:
    """A row's tokens, and the rule for continuing them."""

    def __init__(self, prompt: Sequence[int], *, shares_prefix: bool = False, sender: Sender = TRUSTING) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.shares_prefix = shares_prefix  # whether it may start from another's cache, and leave its own to others
        self.sender = sender
        self.reused = 0  # how many of the prompt's tokens it found in the cache
        self.cached = 0  # how many of the tokens the cache holds
        self.finished = False  # any thread may set this, to cancel
        self.error: Exception | None = None
        self.draw: Draw | None = None  # if set, a backend that can chooses its tokens, and `accept` is given them

    @property
    def detailed(self) -> bool:
        """Whether `record` is to be shown the next step."""
        return False

    @property
    def needs_logits(self) -> bool:
        """Even if the backend chooses its tokens."""
        return True

    @property
    def expects_more(self) -> bool:
        """Whether it would go on after one more token, as far as can be known before that token."""
        return False

    def record(self, outputs: Mapping[str, Floats]) -> None:
        """Is shown this row's outputs of a step, each [T, ...]. `cached` already counts those T tokens."""

    def advance(self, logits: Floats) -> None:
        """Given the logits after the last token, appends another token or finishes."""
        raise NotImplementedError

    def accept(self, token: int, logits: Floats | None) -> None:
        """As `advance`, with the token that the backend chose for `draw`."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finished = True
