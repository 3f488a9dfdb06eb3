"""The decoder as a careful user would write it without these kernels: the whole-model peer.

Projections are packed, layers unrolled, the cache donated, and on a GPU attention is cuDNN's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench.timing import on_gpu
from jaxkernels import models


def weights_of(model: models.Decoder, dtype: Any, *, train: bool = False) -> dict[str, Any]:
    """The same weights, dense, and laid out as XLA is fastest: `[in, out]` on the CPU."""

    def matrix(variable: Any) -> jax.Array:
        return dense(variable) if on_gpu() else dense(variable).T

    def dense(variable: Any) -> jax.Array:
        weight = variable.get_value()
        if isinstance(weight, jk.QuantizedTensor):
            return jk.dequantize(weight, dtype)
        return weight.astype(dtype)

    def layer_weights(layer: Any) -> dict[str, jax.Array]:
        attention, mlp = layer.attention, layer.feed_forward
        linears = dict(qkv=attention.qkv, out=attention.out, gate_up=mlp.gate_up, down=mlp.down)
        norms = dict(
            attention_norm=layer.attention_norm,
            mlp_norm=layer.feed_forward_norm,
            q_norm=attention.q_norm,
            k_norm=attention.k_norm,
        )
        return {name: matrix(linear.weight) for name, linear in linears.items()} | {
            name: dense(norm.scale) for name, norm in norms.items() if norm is not None
        }

    head = None if model.head is None else model.head.weight
    if head is None and not train:
        head = model.embedding
    return {
        "embedding": dense(model.embedding),
        "layers": [layer_weights(layer) for layer in model.layers],
        "norm": dense(model.norm.scale),
        "head": None if head is None else matrix(head),
    }


def empty_caches(config: models.Config, batch: int, length: int, dtype: Any) -> list[Any]:
    shape = (batch, length, config.num_kv_heads, config.head_dim)
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.num_layers)]


def attend(q: jax.Array, k: jax.Array, v: jax.Array, **masks: Any) -> jax.Array:
    implementation: Any = "cudnn" if on_gpu() else "xla"
    causal = "key_value_seq_lengths" not in masks
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, implementation=implementation, **masks
    )


def forward(
    config: models.Config,
    weights: dict[str, Any],
    table: jax.Array,
    tokens: jax.Array,
    start: Any = 0,
    caches: list[Any] | None = None,
    attention: Callable[..., jax.Array] = attend,
) -> tuple[jax.Array, list[Any]]:
    """Logits and the new caches. With caches: a whole prompt or one token, and the last logits.

    `table` has a row for each position, and the tokens take those from `start` on.
    """
    batch, length = tokens.shape
    heads, kv_heads = config.num_heads, config.num_kv_heads
    cos, sin = jnp.split(jax.lax.dynamic_slice_in_dim(table, start, length)[:, None], 2, axis=-1)

    def dense(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.einsum("...i,oi->...o" if on_gpu() else "...i,io->...o", x, weight)

    def norm(x: jax.Array, weight: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + config.eps)
        return (y * weight).astype(x.dtype)

    def rotate(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        a, b = jnp.split(x if weight is None else norm(x, weight), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    def store(cache: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(cache, new, start, axis=1)

    x, filled = weights["embedding"][tokens], []
    for index, w in enumerate(weights["layers"]):
        qkv = dense(norm(x, w["attention_norm"]), w["qkv"])
        qkv = qkv.reshape(batch, length, -1, config.head_dim)
        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=2)
        q, k = rotate(q, w.get("q_norm")), rotate(k, w.get("k_norm"))
        lengths: dict[str, Any] = {}
        if caches is not None:
            filled.append(jax.tree.map(store, caches[index], (k, v)))
            if length == 1:
                k, v = filled[-1]
                ones = jnp.ones(batch, jnp.int32)
                lengths = {"query_seq_lengths": ones, "key_value_seq_lengths": ones + start}
        y = attention(q, k, v, **lengths)
        x += dense(y.reshape(batch, length, -1), w["out"])
        gate, up = jnp.split(dense(norm(x, w["mlp_norm"]), w["gate_up"]), 2, axis=-1)
        x += dense(jax.nn.silu(gate) * up, w["down"])
    x = norm(x if caches is None else x[:, -1], weights["norm"])
    if weights["head"] is None:
        return jnp.einsum("...i,oi->...o", x, weights["embedding"]), filled
    return dense(x, weights["head"]), filled
