"""Picks the backend that a bundle was built for, and imports only the libraries that it needs."""

from collections.abc import Mapping

from moeforge.runtime.backend import Backend
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.compatibility import expect_memory, gpu_for, has_triton, installed, interprets_triton
from moeforge.runtime.cpu.program import CPU_KERNELS
from moeforge.runtime.device import Program
from moeforge.runtime.gpu import Gpu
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
    if is_interpreted(bundle):
        return _load_triton(bundle, max_rows)

    from moeforge.runtime.self_check import check_once

    gpu, kind = gpu_for(bundle), bundle.manifest.plan.backend
    backend = _load_triton(bundle, max_rows) if kind == "triton" else _load_programs(bundle, gpu, max_rows)
    if self_check:
        libraries = ["onnxruntime-gpu" if kind == "cuda" else kind]
        libraries += ["triton"] if bundle.manifest.recipe.experts == "plugin" else []
        # With the rows, since a pass with one says nothing of batched decode.
        check_once(bundle, backend, " ".join([gpu.identity, *map(installed, libraries), str(backend.rows)]))
    return backend


def is_interpreted(bundle: Bundle) -> bool:
    """Whether its kernels will run on Triton's interpreter, which is for tests and needs no GPU."""
    return bundle.manifest.plan.backend == "triton" and interprets_triton() and has_triton()


def _load_triton(bundle: Bundle, max_rows: int) -> Backend:
    from moeforge.runtime.triton.backend import load_triton_backend

    return load_triton_backend(bundle, max_rows)


def _load_programs(bundle: Bundle, gpu: Gpu, max_rows: int) -> Backend:
    from moeforge.runtime.cuda_device import CudaDevice

    plan = bundle.manifest.plan
    assert plan.gpu is not None
    device = CudaDevice()
    expect_memory(bundle, device.free_bytes(), "the GPU's free memory is")
    programs: Mapping[str, Program]
    if plan.backend == "cuda":
        from moeforge.runtime.cuda_session import open_cuda_session
        from moeforge.runtime.ort_program import OrtProgram

        programs = {plan.graph: OrtProgram(open_cuda_session(bundle.folder / plan.graph, device.stream), "cuda", {})}
        spare_bytes = CUDA_SPARE_BYTES
    else:
        from moeforge.runtime.tensorrt_program import load_tensorrt_programs

        programs = load_tensorrt_programs(bundle, gpu, device)
        spare_bytes = TENSORRT_SPARE_BYTES
    return GpuBackend(bundle.manifest, device, programs, HALF_TYPES[plan.gpu.half], max_rows, spare_bytes)
