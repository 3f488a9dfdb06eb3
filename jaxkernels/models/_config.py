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
    """A model's sizes and settings: what a `Decoder` is built from, and its `config`.

    It must be hashable, so it holds tuples: give a dictionary `d` as `tuple(d.items())`.

    Args:
      features: the model's width.
      hidden_features: the width of a feed-forward network, or of one expert.
      max_positions: the longest sequence, in tokens.
      eps: of the RMS norms.
      qk_norm: each head of the queries and keys has an RMS norm.
      tied_embeddings: the embedding is the output head too.
      rope_base: the `base` of `rope_table`. `rope_scaling` and `rope_frequencies` go to that too.
      windows: each layer's sliding window, or `None` for a layer that sees all earlier tokens.
      stop_ids: the tokens that end a reply.
      family: transformers' `model_type`, which says what the layers compute.
      family_settings: what only that family has, such as `num_experts` and `top_k`.

    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> config.family
    'llama'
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
