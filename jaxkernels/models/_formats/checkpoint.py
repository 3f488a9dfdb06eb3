"""A model on disk, in the terms that both file formats are translated into."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxkernels.models._config import Config


class Tensor(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    # Its values; if `qtype` is set, ggml's blocks as uint8 `[out, row bytes]`.
    read: Callable[[], np.ndarray]
    qtype: str | None = None
    decoded: bool = False  # from a quantised type that has no kernel: its float32 is not precision


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Mapping[str, Tensor]  # by transformers' names
    dtype: np.dtype  # of the activations


def expected_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every tensor of such a model, by transformers' name. Lazy, since `config` is unchecked."""
    width, hidden = config.features, config.hidden_features
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    projections = {
        "self_attn.q_proj": ((queries, width), config.qkv_bias),
        "self_attn.k_proj": ((keys, width), config.qkv_bias),
        "self_attn.v_proj": ((keys, width), config.qkv_bias),
        "self_attn.o_proj": ((width, queries), config.out_bias),
        "mlp.gate_proj": ((hidden, width), config.mlp_bias),
        "mlp.up_proj": ((hidden, width), config.mlp_bias),
        "mlp.down_proj": ((width, hidden), config.mlp_bias),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if config.qk_norm:
        norms |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}

    yield "model.embed_tokens.weight", (config.vocab_size, width)
    for layer in range(config.num_layers):
        for name, size in norms.items():
            yield f"model.layers.{layer}.{name}.weight", (size,)
        for name, (shape, has_bias) in projections.items():
            yield f"model.layers.{layer}.{name}.weight", shape
            if has_bias:
                yield f"model.layers.{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (width,)
    if not config.tied_embeddings:
        yield "lm_head.weight", (config.vocab_size, width)


def match_tensors(
    config: Config,
    stored: Mapping[str, Tensor],
    origin: object,
    stored_name: Callable[[str], str] = str,
) -> dict[str, Tensor]:
    """Rename a file's tensors, which must be exactly those that `config` calls for."""
    unused = dict(stored)
    tensors = {}
    for name, shape in expected_shapes(config):
        key = stored_name(name)
        if key not in unused:
            raise ValueError(f"{origin}: tensor {key} is missing")
        tensors[name] = unused.pop(key)
        if tensors[name].shape != shape:
            raise ValueError(
                f"{origin}: tensor {key} has shape {tensors[name].shape}, but the model's "
                f"settings call for {shape}"
            )
    if unused:
        raise ValueError(f"{origin}: tensor {min(unused)} is not part of a supported model")
    return tensors
