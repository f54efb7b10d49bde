"""Runs a bundle's engines on TensorRT-RTX or on mainline TensorRT."""

import weakref
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from moeforge.runtime.bundle import Bundle
from moeforge.runtime.caches import cache_folder, keep
from moeforge.runtime.cuda_device import CudaDevice
from moeforge.runtime.device import Buffer
from moeforge.runtime.errors import BundleError
from moeforge.runtime.gpu import Gpu
from moeforge.runtime.manifest import engine_of
from moeforge.runtime.weight_file import place_weights

GREATEST = 2  # of a profile's least, likeliest and greatest shapes


def load_tensorrt_programs(bundle: Bundle, gpu: Gpu, device: CudaDevice) -> dict[str, "TensorRtProgram"]:
    """The engines share one copy of the weights and, since they never run together, one scratch buffer."""
    plan = bundle.manifest.plan
    trt = import_module(plan.backend.replace("-", "_"))
    if bundle.manifest.recipe.experts == "plugin":
        import_module("moeforge.runtime.triton_plugins")
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engines = {}
    for graph in plan.graphs:
        file = bundle.folder / engine_of(graph)
        engines[graph] = _expect(runtime.deserialize_cuda_engine(file.read_bytes()), f"load {file}")

    taken = {engine.get_tensor_name(index) for engine in engines.values() for index in range(engine.num_io_tensors)}
    weights = place_weights(bundle.folder, taken, device.hold)
    size = max(1, *(engine.device_memory_size_v2 for engine in engines.values()))
    scratch = device.allocate(size), size

    programs = {}
    for graph, engine in engines.items():
        kernels = cache_folder() / "kernels" / f"{bundle.manifest.files[engine_of(graph)]}-{gpu.identity}"
        rtx = plan.backend == "tensorrt-rtx"
        programs[graph] = TensorRtProgram(trt, engine, device, weights, scratch, kernels if rtx else None)
    return programs


class TensorRtProgram:
    """An engine, with a context for each of its profiles."""

    def __init__(
        self,
        trt: Any,
        engine: Any,
        device: CudaDevice,
        weights: Mapping[str, Buffer],
        scratch: tuple[int, int],
        kernels: Path | None,
    ) -> None:
        """Only TensorRT-RTX has `kernels`: the file of those that it compiles for this GPU as it runs."""
        self._device, self._engine = device, engine
        self._captures = kernels is None  # TensorRT-RTX swaps kernels as it learns shapes, so it captures by itself
        self._contexts: dict[int, Any] = {}  # by the most rows that each takes, ascending
        self._bound: tuple[Mapping[str, Buffer], Mapping[str, Buffer]] | None = None
        self._replay: Callable[[], None] | None = None

        self._configs = [engine.create_runtime_config() for _ in range(engine.num_optimization_profiles)]
        cache = self._configs[0].create_runtime_cache() if kernels else None
        if kernels and cache and kernels.is_file():
            cache.deserialize(kernels.read_bytes())  # which turns down a stale or damaged file
        for profile, config in enumerate(self._configs):
            rows, tokens = engine.get_tensor_profile_shape("input_ids", profile)[GREATEST]
            config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            if cache:
                _expect(config.set_runtime_cache(cache), "take its runtime cache")
                if tokens == 1:
                    config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            context = self._contexts[rows] = _expect(engine.create_execution_context(config), "create a context")
            _expect(context.set_optimization_profile_async(profile, device.stream), "select a profile")
            context.set_device_memory(*scratch)
            for name, weight in weights.items():
                _expect(context.set_tensor_address(name, weight.address), f"bind {name}")
        if kernels:
            _save_kernels(cache, kernels)  # now, in case the process is killed, and again with what it has learnt
            weakref.finalize(self, _save_kernels, cache, kernels)

    def run(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        rows, tokens = inputs["input_ids"].shape
        context = next(context for most, context in self._contexts.items() if rows <= most)

        def enqueue() -> None:
            _expect(context.execute_async_v3(self._device.stream), "run a step")

        if self._bound != (inputs, outputs):
            self._bound = self._replay = None
            for name, buffer in inputs.items():
                _expect(context.set_input_shape(name, buffer.shape), f"take {name} of shape {buffer.shape}")
            for name, buffer in {**inputs, **outputs}.items():
                _expect(context.set_tensor_address(name, buffer.address), f"bind {name}")
            self._bound = inputs, outputs
            enqueue()  # the first run at a new shape does work on the host that a capture must not include
        elif self._captures and tokens == 1:
            self._replay = self._replay or self._device.capture(enqueue)
            self._replay()
        else:
            enqueue()


def _save_kernels(cache: Any, file: Path) -> None:
    if serialized := cache.serialize():
        keep(file, bytes(serialized))


def _expect(result: Any, action: str) -> Any:
    """TensorRT logs a failure, and returns None or False."""
    if not result:
        raise BundleError(
            f"TensorRT could not {action}; its reason is on standard error. "
            "Free GPU memory if it ran out, and otherwise delete the bundle and build it on this machine."
        )
    return result
