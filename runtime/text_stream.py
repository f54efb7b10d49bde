"""Turns tokens into text as they arrive, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """tokenizers' DecodeStream cannot be flushed, and raises on the invalid bytes that sampling can yield."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        # A token's text depends on what precedes it (a leading space), so new tokens are decoded after old.
        self._old = list(prompt)
        self._new: list[int] = []
        self._held = ""  # text that may yet become a stop string
        self.stopped = False
        self.length = 0  # of all the whole characters so far, released or not

    def push(self, token: int) -> str:
        """Returns the text that is now certain."""
        self._new.append(token)
        text = self._new_text()
        if not text or text.endswith(INCOMPLETE):
            # The whole characters before an incomplete one may already hold a stop string.
            whole = text.rstrip(INCOMPLETE)
            return self._release(whole) if any(stop in self._held + whole for stop in self._stops) else ""
        self._old, self._new = self._new, []
        return self._release(text)

    def flush(self) -> str:
        """Returns what was held back, once no token will follow."""
        return "" if self.stopped else self._release(self._new_text()) + self._held

    def _new_text(self) -> str:
        text = self._decode(self._old + self._new)
        return text[len(commonprefix([text, self._decode(self._old)])) :]  # noqa: RUF071 - text, not paths

    def _release(self, new_text: str) -> str:
        self.length += len(new_text)
        text = self._held + new_text
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        certain = next(
            (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]
