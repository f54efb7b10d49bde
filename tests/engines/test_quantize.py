import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from moeforge.engines.quantize import pack, quantize, unpack
from moeforge.export.lazy_weight import LazyWeight

matrices = arrays(np.float32, (3, 64), elements=st.floats(-1e4, 1e4, width=32))


@given(matrices, st.sampled_from([4, 8]), st.sampled_from([16, 32]))
def test_no_weight_moves_by_more_than_its_rounding_step(matrix, bits, block):
    quantized = quantize(LazyWeight.of_matrices(lambda: iter([torch.tensor(matrix)]), matrix.shape), bits, block)
    codes, scales = quantized.codes.numpy(), quantized.scales.numpy()

    largest = np.abs(matrix).reshape(3, -1, block).max(-1).repeat(block, -1)
    # At 4 bits the value opposite a block's extreme is clipped by a whole step.
    allowed = largest / 254 if bits == 8 else largest / 8
    assert (np.abs(codes * scales.repeat(block, -1) - matrix) <= allowed * 1.001 + 1e-35).all()
    assert -(2 ** (bits - 1)) <= codes.min() <= codes.max() < 2 ** (bits - 1)
    assert bits == 4 or (scales > 0).all()


def test_the_first_of_two_4_bit_codes_takes_the_low_half():
    codes = torch.tensor([[1, 2, 15, 0]], dtype=torch.uint8)
    assert pack(codes, 4).tolist() == [[0x21, 0x0F]]
    assert unpack(pack(codes, 4), 4).equal(codes)
