"""The `triton` target's backend, which runs a whole model on the kernels of triton_ops/."""
