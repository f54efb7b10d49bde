"""The `cpu` target: the traced graph on ONNX Runtime's fused kernels."""
