import numba
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeforge.engines.cpu.panels import SCALE_TYPE, in_panels
from moeforge.engines.quantize import quantize
from moeforge.export.lazy_weight import LazyWeight
from moeforge.runtime.cpu.products import plan_product, round_input, run_product
from moeforge.runtime.cpu.records import INSTRUCTION


@numba.njit
def multiply(products, x, table):
    product = products[0]
    for token in range(len(x)):
        round_input(product.a.address + token * product.a.stride, x[token], product.bits, product.block)
    for task in range(plan_product(product, len(x), table)):
        run_product(product, task, table)


def whole(weight):
    return torch.cat([piece.flatten() for piece in weight.pieces()]).to(weight.torch_dtype)


@given(
    form=st.sampled_from([(4, 16), (4, 32), (8, 16), (8, 64)]),
    tokens=st.integers(1, 19),
    rows=st.integers(1, 150),
    blocks=st.integers(1, 5),
    extreme=st.booleans(),
)
def test_a_product_of_whole_numbers_is_exact(form, tokens, rows, blocks, extreme):
    """With every input and code at its limit, too, where the 4-bit kernel's partial sums wrap around."""
    (bits, block), random = form, np.random.default_rng(rows)
    width, limit = blocks * block, {4: 1927, 8: 32767}[bits]
    x, matrix = random.integers(-limit, limit, (tokens, width)), random.normal(size=(rows, width))
    if extreme:
        x, matrix = np.where(x < 0, -limit, limit), np.sign(matrix)
    x[:, 0] = limit  # so that the inputs' scale is 1
    weight = LazyWeight.of_matrices(lambda: iter([torch.from_numpy(matrix)]), matrix.shape)
    codes, scales = map(whole, in_panels("matrix", weight, bits, block).values())

    out, rounded = np.full((tokens, 160), np.nan, np.float32), np.zeros((tokens, 1024), np.uint8)
    product = np.zeros(1, INSTRUCTION)
    product["out"], product["a"] = (out.ctypes.data, out.strides[0], rows, 1), (rounded.ctypes.data, 1024, width, 1)
    product["b"]["address"], product["c"]["address"] = codes.data_ptr(), scales.data_ptr()
    product["bits"], product["block"], product["experts"] = bits, block, 1
    multiply(product, x.astype(np.float32), np.zeros((4, tokens), np.int64))

    plain = quantize(weight, bits, block, SCALE_TYPE)
    values = (whole(plain.codes).view(-1, block) * whole(plain.scales).double()[:, None]).view(rows, width).numpy()
    assert (np.abs(out[:, :rows] - x @ values.T) <= 4e-7 * (np.abs(x) @ np.abs(values.T))).all()  # float32's own error
