"""How many CPU threads a build or a gate takes. Torch holds the number, and the engines are given the same."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from moeforge.pipeline.errors import PipelineError
from moeforge.runtime.host import default_threads

WAIT_POLICY = "OMP_WAIT_POLICY"


def expect_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise PipelineError(f"--threads must be 1 or more, not {threads}.")


def load_torch() -> None:
    """With threads that sleep while they wait. By default they spin, and hold the core that a busy neighbour has left.

    OpenMP reads the setting as torch is first imported. Child processes do not inherit it.
    """
    if WAIT_POLICY not in os.environ:
        os.environ[WAIT_POLICY] = "PASSIVE"
        try:
            importlib.import_module("torch")
        finally:
            del os.environ[WAIT_POLICY]


@contextlib.contextmanager
def limited_threads(threads: int | None) -> Iterator[None]:
    """By default torch's own number, which follows OMP_NUM_THREADS, within a container's limit, which torch ignores."""
    expect_threads(threads)
    load_torch()
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, default_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
