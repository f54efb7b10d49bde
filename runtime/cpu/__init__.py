"""The kernels that run int8 and int4 bundles on the CPU. Numba compiles them for the processor at hand."""
