"""How long tasks report on themselves."""

from collections.abc import Callable

Advance = Callable[[int, int], None]  # called with the work done and the work in all
Progress = Callable[[str], Advance]  # called with its name when a stage begins


def no_progress(stage: str) -> Advance:
    return lambda done, total: None
