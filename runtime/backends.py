"""Picks the backend that a bundle was built for."""

from moeforge.runtime.backend import Backend
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.errors import BundleError


def load_backend(bundle: Bundle, max_rows: int, threads: int | None) -> Backend:
    """Imports only the libraries that this bundle needs."""
    if bundle.manifest.plan.backend == "cpu":
        from moeforge.runtime.cpu_backend import load_cpu_backend

        return load_cpu_backend(bundle, max_rows, threads)
    raise BundleError(
        f"{bundle.folder} holds TensorRT engines, which moeforge builds but does not run yet. "
        "Build with `--target cpu` to generate on this machine."
    )
