"""Opens the `cuda` target's graph on ONNX Runtime's CUDA provider, or refuses: never on the CPU instead."""

from pathlib import Path

import onnxruntime as ort

from moeforge.runtime.cpu_backend import session_options
from moeforge.runtime.errors import BundleError

PROVIDER = "CUDAExecutionProvider"
# ONNX Runtime puts shape arithmetic on the CPU on purpose, so its own ban on that provider is too strict.
HEAVY_OPERATORS = {"MatMul", "FusedMatMul", "Gemm", "MoE", "QMoE", "GroupQueryAttention", "Attention", "TensorScatter"}
CURE = "Install its libraries with `pip install 'onnxruntime-gpu[cuda,cudnn]'`, or build with `--target auto`."


def open_cuda_session(graph: Path, stream: int) -> ort.InferenceSession:
    if PROVIDER not in ort.get_available_providers():
        raise BundleError(f"This build of ONNX Runtime has no CUDA provider. {CURE}")
    ort.preload_dlls()  # from NVIDIA's wheels, where the system's loader does not look
    settings = {
        "user_compute_stream": str(stream),
        "use_tf32": "0",  # the routers must stay in float32
        "arena_extend_strategy": "kSameAsRequested",  # or loading the weights could claim twice their size
    }
    options = session_options(threads=1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = ort.InferenceSession(graph, options, providers=[(PROVIDER, settings)], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        raise BundleError(f"ONNX Runtime could not load {graph} on CUDA ({error}). {CURE}") from error

    if PROVIDER not in session.get_providers():  # it only logs a provider that fails to start
        raise BundleError(f"ONNX Runtime's CUDA provider did not start. {CURE}")
    if strays := heavy_operators_on_cpu(session):
        raise BundleError(
            f"ONNX Runtime has no CUDA kernel for {', '.join(strays)} in {graph}, and would run it on the CPU. "
            "Build with another --precision, or with `--target auto`."
        )
    return session


def heavy_operators_on_cpu(session: ort.InferenceSession) -> list[str]:
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER)
    return sorted({node.op_type for part in parts for node in part.get_nodes()} & HEAVY_OPERATORS)
