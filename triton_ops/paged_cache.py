"""A step's packed tokens, and the pages of the KV cache that their sequences own."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import jit


class Batch(NamedTuple):
    """B sequences, whose new tokens follow one another. Tokens past the last sequence's are padding. All are int32."""

    positions: Tensor  # [N], of each token in its sequence
    sequences: Tensor  # [N], which sequence each token belongs to; negative for padding
    query_starts: Tensor  # [B + 1], each sequence's first token, and then the end of the last
    page_table: Tensor  # [B, table_width], each sequence's pages in order
    table_width: int


class PagedCache(NamedTuple):
    """One layer's keys and values."""

    key_pages: Tensor  # [pages, G, page_size, S]
    value_pages: Tensor
    kv_heads: int
    page_size: int  # a power of two, and at least 16
    head_size: int

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "PagedCache":
        return cls(keys, values, *keys.shape[1:])


@jit
def cache_offset(
    batch: Batch, cache: PagedCache, sequence: tl.tensor, kv_head: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Where that position's key lies among the keys, and its value among the values."""
    index = position // cache.page_size
    page = tl.load(batch.page_table + sequence * batch.table_width + index).to(tl.int64)
    return ((page * cache.kv_heads + kv_head - index) * cache.page_size + position) * cache.head_size
