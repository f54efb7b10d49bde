"""The TensorRT targets: a prefill and a decode engine over one copy of the weights."""
