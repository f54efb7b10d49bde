"""How many CPU threads a build or a gate takes. Torch holds the number, and the engines are given the same."""

import contextlib
from collections.abc import Iterator

from moeforge.pipeline.errors import PipelineError
from moeforge.runtime.host import default_threads


def expect_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise PipelineError(f"--threads must be 1 or more, not {threads}.")


@contextlib.contextmanager
def limited_threads(threads: int | None) -> Iterator[None]:
    """By default torch's own number, which follows OMP_NUM_THREADS, within a container's limit, which torch ignores."""
    import torch

    expect_threads(threads)
    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, default_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
