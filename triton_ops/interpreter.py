"""Mends Triton 3.6's interpreter, which under NumPy 2.4 or later cannot run a loop whose bounds are computed."""

from typing import Any

import triton


def mend_loop_bounds() -> None:
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
