"""GPU kernels behind the custom ops. Shape letters are those of export/decoder.py, and tensors are contiguous.

Every kernel sums in float32 and in a fixed order, and never waits for the host.
"""
