"""A decoder's shape."""

import dataclasses
from typing import Any

# Limits on what a model's files may ask for, which the manual states.
MAX_LAYERS = 1024
MAX_HEADS = MAX_HEAD_DIM = 1024
MAX_EXPERTS = 4096
MAX_WIDTH = 2**20
MAX_VOCAB_SIZE = MAX_POSITIONS = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """What a `Decoder` is built from, and its `config`.

    It is hashable, as Flax needs static attributes to be: `rope_scaling` holds the items of
    `rope_table`'s `scaling`. `windows` has each layer's sliding window, or None.

    `family` is transformers' `model_type`, and says what the layers compute. `family_settings`
    holds the items of a dictionary of what only that family has.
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
    family: str = "llama"
    family_settings: tuple[tuple[str, Any], ...] = ()
