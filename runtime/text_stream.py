"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from os.path import commonprefix

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MOST_PENDING = 16  # tokens that may wait for one to end on a whole character
CHARACTER_BYTES = 4  # the most in UTF-8


class TextStream:
    """tokenizers' DecodeStream cannot be flushed, and raises on the invalid bytes that sampling can yield."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        special_names: Mapping[int, str] | None = None,
    ) -> None:
        """`special_names` has the special tokens that `stops` name. They can match a stop string, but never show."""
        self._decode = decode
        self._stops = stops
        self._special_names = special_names or {}
        # A token's text depends on what precedes it (a leading space), so new tokens are decoded after old.
        self._old = list(prompt)
        self._new: list[int] = []
        self._held = ""  # text that may yet become a stop string
        self._shown: list[bool] = []  # for each character of it: false in the name of a special token
        self.stopped = False
        self.length = 0  # of all the whole characters so far, released or not

    def push(self, token: int, hidden: bool = False) -> str:
        """Returns the text that is now certain. A `hidden` token, such as an end token, adds none."""
        if token in self._special_names:
            text = self._new_text() if self._new else ""
            self._old, self._new = self._new or self._old, []
            return self._release(text, self._special_names[token])
        if hidden or not self._decode([token, token]):  # twice, since a decoder may drop a text's first space
            return ""
        self._new.append(token)
        text = self._new_text()
        if text and not text.endswith(INCOMPLETE):
            self._old, self._new = self._new, []
            return self._release(text)
        # The whole characters before an incomplete one may already hold a stop string.
        if any(stop in self._held + text.rstrip(INCOMPLETE) for stop in self._stops):
            return self._release(text.rstrip(INCOMPLETE))
        if len(self._new) < MOST_PENDING:
            return ""
        # Later bytes can change only the last character. Letting the rest go keeps each decode short.
        self._old, self._new = self._new[:-CHARACTER_BYTES], self._new[-CHARACTER_BYTES:]
        return self._release(text[: max(0, len(text) - len(self._new_text()))])

    def flush(self) -> str:
        """Returns what was held back, once no token will follow."""
        return "" if self.stopped else self._release(self._new_text()) + self._take(len(self._held))

    def _new_text(self) -> str:
        text = self._decode(self._old + self._new)
        return text[len(commonprefix([text, self._decode(self._old)])) :]  # noqa: RUF071 - text, not paths

    def _release(self, new_text: str, special_name: str = "") -> str:
        self.length += len(new_text)
        self._held = text = self._held + new_text + special_name
        self._shown += [True] * len(new_text) + [False] * len(special_name)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, text[: min(starts)]
            return self._take(min(starts))
        beginnings = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return self._take(next(beginnings, len(text)))

    def _take(self, count: int) -> str:
        """Removes the first characters of the held text, and returns those that show."""
        taken = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return taken
