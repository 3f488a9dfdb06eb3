"""A decoder's shape."""

import dataclasses
from typing import Any

ARCHITECTURES = ("llama", "qwen2", "qwen3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """What a `Decoder` is built from, and its `config`.

    It is hashable, as Flax needs static attributes to be: `rope_scaling` holds the items of
    `rope_table`'s `scaling`. `windows` has each layer's sliding window, or None.
    """

    vocab_size: int
    features: int
    hidden_features: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    eps: float = 1e-6
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    rope_base: float = 10000.0
    rope_scaling: tuple[tuple[str, Any], ...] = ()
    rope_frequencies: tuple[float, ...] | None = None
    windows: tuple[int | None, ...] | None = None
    stop_ids: tuple[int, ...] = ()
