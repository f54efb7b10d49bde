"""The GPU kernels behind the custom ops."""
