"""The attention op: picks the kernels for the step."""

import math

from torch import Tensor

from moeforge.triton_ops.decode_attention import decode_attention
from moeforge.triton_ops.paged_cache import Batch, PagedCache
from moeforge.triton_ops.prefill_attention import prefill_attention
from moeforge.triton_ops.rope import Rope, rope_and_cache


def attention(
    qkv: Tensor, rope: Rope, batch: Batch, cache: PagedCache, scale: float, window: int, arrivals: Tensor
) -> Tensor:
    """Adds the new tokens to the cache, and returns what each finds among the last `window` entries, [N, H*S].

    If there are as many tokens as sequences, each sequence has one or none. The results for padding are undefined.
    """
    scale *= math.log2(math.e)
    reach = window if window < min(len(rope.cos), batch.table_width * cache.page_size) else None
    if len(qkv) == len(batch.page_table):
        return decode_attention(qkv, rope, batch, cache, scale, reach, arrivals)
    return prefill_attention(rope_and_cache(qkv, rope, batch, cache), batch, cache, scale, reach)
