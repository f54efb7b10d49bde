"""With no GPU, kernels run on Triton's interpreter. That must be settled before tests/ imports anything."""

import os

from moeforge.runtime.gpu import find_gpu

if find_gpu() is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")
