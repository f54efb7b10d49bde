"""Finds the GPU: the first that CUDA_VISIBLE_DEVICES leaves visible."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moeforge.runtime.errors import BundleError

LEAST_CUDA = 13000  # TensorRT's and ONNX Runtime's wheels are built for CUDA 13


class NoGpuError(BundleError):
    """There is no driver, or no GPU under it. The message says which."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 89 for 8.9
    memory_bytes: int
    identity: str  # of this very card and its driver
    cuda: int = LEAST_CUDA  # the newest that its driver supports: 13020 for 13.2


def require_gpu() -> Gpu:
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:  # no bindings for this platform, or no library for them to load
        raise NoGpuError("this machine has no NVIDIA driver") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise NoGpuError(f"the NVIDIA driver offers no GPU ({status.name})")
    if (cuda := checked(driver.cuDriverGetVersion())) < LEAST_CUDA:
        raise NoGpuError(f"the NVIDIA driver stops at CUDA {cuda // 1000}, and CUDA 13 (driver 580) is needed")

    device = checked(driver.cuDeviceGet(0))
    attributes = driver.CUdevice_attribute
    major = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return Gpu(
        name=checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        capability=10 * major + minor,
        memory_bytes=checked(driver.cuDeviceTotalMem(device)),
        identity=f"{checked(driver.cuDeviceGetUuid(device)).bytes.hex()}-{cuda}",
        cuda=cuda,
    )


def find_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except NoGpuError:
        return None


def checked(returned: Sequence[Any]) -> Any:
    """The first result of a driver call. The bindings put a status before the results, and never raise it."""
    status, *results = returned
    if status != 0:
        raise BundleError(f"CUDA reports {status.name}. Check with nvidia-smi that the GPU is well and has room.")
    return results[0] if results else None
