"""Picks the backend that a bundle was built for, and imports only the libraries that it needs."""

from collections.abc import Mapping

from moeforge.runtime.backend import Backend
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.cpu.program import CPU_KERNELS
from moeforge.runtime.device import Program
from moeforge.runtime.gpu_backend import GpuBackend
from moeforge.runtime.manifest import HALF_TYPES

TENSORRT_SPARE_BYTES = 300 * 10**6  # for the kernels and CUDA graphs that it makes as it runs
CUDA_SPARE_BYTES = 1500 * 10**6  # ONNX Runtime allocates its activations only at the first steps


def load_backend(bundle: Bundle, max_rows: int, threads: int | None, *, self_check: bool = True) -> Backend:
    """A gate turns `self_check` off: it is the stricter check, and says where a fault lies."""
    if bundle.manifest.plan.backend == CPU_KERNELS:
        from moeforge.runtime.cpu.backend import KernelBackend

        return KernelBackend(bundle, max_rows, threads)
    if bundle.manifest.plan.backend == "cpu":
        from moeforge.runtime.cpu_backend import load_cpu_backend

        return load_cpu_backend(bundle, max_rows, threads)
    return _load_on_gpu(bundle, max_rows, self_check)


def _load_on_gpu(bundle: Bundle, max_rows: int, self_check: bool) -> Backend:
    from moeforge.runtime.compatibility import expect_memory, gpu_for, installed

    gpu = gpu_for(bundle)

    from moeforge.runtime.cuda_device import CudaDevice
    from moeforge.runtime.self_check import check_once

    plan = bundle.manifest.plan
    assert plan.gpu is not None
    device = CudaDevice()
    expect_memory(bundle, device.free_bytes(), "the GPU's free memory is")
    programs: Mapping[str, Program]
    if plan.backend == "cuda":
        from moeforge.runtime.cuda_session import open_cuda_session
        from moeforge.runtime.ort_program import OrtProgram

        programs = {plan.graph: OrtProgram(open_cuda_session(bundle.folder / plan.graph, device.stream), "cuda", {})}
        library, spare_bytes = "onnxruntime-gpu", CUDA_SPARE_BYTES
    else:
        from moeforge.runtime.tensorrt_program import load_tensorrt_programs

        programs = load_tensorrt_programs(bundle, gpu, device)
        library, spare_bytes = plan.backend, TENSORRT_SPARE_BYTES

    backend = GpuBackend(bundle.manifest, device, programs, HALF_TYPES[plan.gpu.half], max_rows, spare_bytes)
    if self_check:
        # With the rows, since a pass with one says nothing of batched decode.
        check_once(bundle, backend, f"{gpu.identity} {installed(library)} {backend.rows}")
    return backend
