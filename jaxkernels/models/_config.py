"""A decoder's shape, and typed reading of the settings that describe one."""

import dataclasses
import math
from collections.abc import Mapping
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


_REQUIRED: Any = object()


class Settings:
    """Values from a user's file. A null is the same as a missing key; errors name file and key."""

    def __init__(self, values: Mapping[str, Any], origin: object):
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.origin = origin

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise ValueError(f"{self.origin}: {key} is missing")
            return default
        value = self.values[key]
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            raise ValueError(
                f"{self.origin}: {key} must be of type {kind.__name__}, got {value!r:.60}"
            )
        return value

    def positive(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.get(key, kind, default)
        if key in self.values and not 0 < value < math.inf:
            raise ValueError(f"{self.origin}: {key} must be positive, got {value}")
        return value

    def ids(self, key: str) -> tuple[int, ...]:
        """One token id or a list of them."""
        value = self.values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise ValueError(f"{self.origin}: {key} must hold token ids, got {value!r:.60}")
        return tuple(ids)

    def only(self, key: str, *supported: Any) -> None:
        """Refuse a setting that is present with any other value."""
        if key in self.values and self.values[key] not in supported:
            choices = f" (only {', '.join(map(repr, supported))})" if supported else ""
            raise ValueError(
                f"{self.origin}: {key} = {self.values[key]!r:.60} is not supported{choices}"
            )
