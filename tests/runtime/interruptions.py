"""Acts at an exact line of the runtime, so that a test can try each place where a signal may land."""

import contextlib
import itertools
import sys


@contextlib.contextmanager
def at_line(number, action):
    """Calls `action` before the runtime executes its line of that `number`. Yields a function that counts the lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("moeforge.runtime"):
            return None
        if event == "line" and next(lines) == number:
            action()
        return trace

    sys.settrace(trace)
    try:
        yield lambda: next(lines)
    finally:
        sys.settrace(None)
