"""The ops of DeepSeek-V4's attention, for inference with its FP8 cache.

Where they apply RoPE, they rotate the last `R` elements of a head, in adjacent pairs. `R` is the
rotary size of the table, which comes from `rope_table`.
"""

from jaxkernels.ops.dsv4.cache import empty_cache, k_norm_rope_store, read_cache
from jaxkernels.ops.dsv4.q import indexer_q, q_norm_rope
from jaxkernels.ops.dsv4.sparse_attention import sparse_attention

__all__ = [
    "empty_cache",
    "indexer_q",
    "k_norm_rope_store",
    "q_norm_rope",
    "read_cache",
    "sparse_attention",
]
