"""The `cuda` target: the traced graph on ONNX Runtime's fused CUDA kernels."""
