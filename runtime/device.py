"""All that the GPU backend asks of hardware: memory, and graphs that run on it.

A GPU provides these, and so does the CPU when it rehearses a bundle for a GPU that is not here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Buffer(NamedTuple):
    """A tensor in a device's memory."""

    address: int
    dtype: str  # as ONNX names it
    shape: tuple[int, ...]


class Stripes(NamedTuple):
    """Runs of `width` bytes that start `pitch` bytes apart."""

    runs: int
    width: int
    pitch: int


class Device(Protocol):
    """Operations take effect in the order of their calls. Memory lives as long as the device."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """The address of `size` zeroed bytes, aligned to 256."""

    def upload(self, address: int, array: NDArray[Any]) -> None: ...

    def download(self, address: int, array: NDArray[Any]) -> None:
        """Returns once `array` is filled."""

    def copy(self, source: int, destination: int, stripes: Stripes) -> None: ...

    def zero(self, address: int, stripes: Stripes) -> None: ...


class Program(Protocol):
    """One graph, with its weights already bound."""

    def run(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None: ...
