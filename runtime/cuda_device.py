"""A GPU's memory and one stream, through NVIDIA's bindings of the driver."""

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver
from numpy.typing import NDArray

from moeforge.runtime.device import Stripes
from moeforge.runtime.gpu import checked


class CudaDevice:
    def __init__(self) -> None:
        # The primary context is the one that TensorRT, ONNX Runtime and torch use too.
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
        self._stream = self._call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_DEFAULT.value)
        self.stream = int(self._stream)
        self._release_with(self, driver.cuStreamDestroy, self._stream)

    def free_bytes(self) -> int:
        return int(self._call(driver.cuMemGetInfo))

    def allocate(self, size: int) -> int:
        memory = self._call(driver.cuMemAlloc, size)
        self._release_with(self, driver.cuMemFree, memory)
        self._call(driver.cuMemsetD8Async, memory, 0, size, self._stream)
        return int(memory)

    def hold(self, array: NDArray[Any]) -> int:
        """The address of a copy of `array`."""
        address = self.allocate(array.nbytes)
        self.upload(address, array)
        return address

    def upload(self, address: int, array: NDArray[Any]) -> None:
        # The driver has staged pageable memory by the time it returns, so the array may then go.
        self._call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, address: int, array: NDArray[Any]) -> None:
        self._call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self._stream)
        self._call(driver.cuStreamSynchronize, self._stream)

    def copy(self, source: int, destination: int, stripes: Stripes) -> None:
        self._call(driver.cuMemcpy2DAsync, describe_copy(source, destination, stripes), self._stream)

    def zero(self, address: int, stripes: Stripes) -> None:
        self._call(driver.cuMemsetD2D8Async, address, stripes.pitch, 0, stripes.width, stripes.runs, self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Records what `enqueue` puts on the stream, without running it. The result replays it as a CUDA graph."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            enqueue()
        finally:
            graph = self._call(driver.cuStreamEndCapture, self._stream)
        executable = self._call(driver.cuGraphInstantiate, graph, 0)
        self._call(driver.cuGraphDestroy, graph)

        def replay() -> None:
            self._call(driver.cuGraphLaunch, executable, self._stream)

        self._release_with(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return _call_in(self._context, function, *arguments)

    def _release_with(self, owner: object, release: Callable[..., Any], handle: object) -> None:
        # At exit the driver takes everything back, and may already have done so.
        weakref.finalize(owner, _call_in, self._context, release, handle).atexit = False


def describe_copy(source: int, destination: int, stripes: Stripes) -> Any:
    copy = driver.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.srcDevice, copy.dstDevice = source, destination
    copy.srcPitch = copy.dstPitch = stripes.pitch
    copy.WidthInBytes, copy.Height = stripes.width, stripes.runs
    return copy


def _call_in(context: object, function: Callable[..., Any], *arguments: object) -> Any:
    checked(driver.cuCtxSetCurrent(context))  # a context is current for one thread, and any thread may step
    return checked(function(*arguments))
