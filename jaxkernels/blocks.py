"""The parts of a pre-norm decoder, as pure functions of weight pytrees, for any framework."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkernels as jk
from jaxkernels._core import Implementation
from jaxkernels.ops.linear.linear import fuses
from jaxkernels.reference.linear.linear import add_bias
from jaxkernels.reference.precision import widen

__all__ = [
    "AttentionWeights",
    "FeedForwardWeights",
    "Linear",
    "Pages",
    "Stream",
    "attention_block",
    "classify",
    "feed_forward",
    "gated_mlp",
    "predict",
    "self_attention",
]

Matrix = jax.Array | jk.QuantizedTensor


class Linear(NamedTuple):
    """A weight `[out, in]`, or a tuple of them whose results are packed, and a bias for it all."""

    weight: Matrix | tuple[Matrix, ...]
    bias: jax.Array | None = None


# A callable is a framework's own layer, or an adapter around one.
Projection = Matrix | tuple[Matrix, ...] | Linear | Callable[[jax.Array], jax.Array]


class AttentionWeights(NamedTuple):
    """The packed QKV projection, the output projection, and any weights of Q's and K's norms."""

    qkv: Projection
    out: Projection
    qk_norm: tuple[jax.Array, jax.Array] | None = None


class FeedForwardWeights(NamedTuple):
    """The packed gate and up projections, and the down projection."""

    gate_up: Projection
    down: Projection


class Pages(NamedTuple):
    """Where a step's tokens go in the cache, and what they see: see `paged_attention`."""

    slots: jax.Array
    block_tables: jax.Array
    context_lens: jax.Array
    query_starts: jax.Array | None = None


class Stream(NamedTuple):
    """The residual stream, `base + update`, with the addition left for the next norm's kernel."""

    base: jax.Array
    update: jax.Array | None = None

    def total(self) -> jax.Array:
        """The stream as one array."""
        return self.base if self.update is None else self.base + self.update


for _kind in (AttentionWeights, FeedForwardWeights, Linear, Pages, Stream):
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"{__name__}.{_kind.__name__}"
    )

# A block returns the kind it was given.
Hidden = TypeVar("Hidden", jax.Array, Stream)


@dataclasses.dataclass(frozen=True)
class _Fused:
    """A projection that also does the work that `options` ask of `linear`."""

    projection: Linear
    options: dict[str, Any]


def _fuse(x: jax.Array, projection: Projection, **options: Any) -> Any:
    """The projection with these options, or None if they would not share its kernel."""
    weight, bias = projection if isinstance(projection, Linear) else (projection, None)
    if callable(weight) or isinstance(weight, tuple | list) or not fuses(x, weight):
        return None
    return _Fused(Linear(weight, bias), options)


def project(
    x: jax.Array,
    projection: Projection,
    *,
    out_dtype: DTypeLike | None = None,
    activation: Literal["swiglu"] | None = None,
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """`linear`, for any kind of projection. Separate weights are packed as `shards` describes."""
    linear = functools.partial(jk.linear, x, out_dtype=out_dtype, implementation=implementation)
    if isinstance(projection, _Fused):
        linear, projection = functools.partial(linear, **projection.options), projection.projection
    if callable(projection):
        y = projection(x)
    else:
        weight, bias = projection if isinstance(projection, Linear) else (projection, None)
        if not isinstance(weight, tuple | list):
            return linear(weight, bias, activation=activation, shards=shards if activation else 1)
        y = _pack([linear(part) for part in weight], shards)
        y = y if bias is None else add_bias(widen(y), bias, 1.0, y.dtype)
    y = y.astype(x.dtype if out_dtype is None else out_dtype)
    return jk.swiglu(y, shards=shards, implementation=implementation) if activation else y


def _pack(parts: Sequence[jax.Array], shards: int) -> jax.Array:
    tokens = parts[0].shape[:-1]
    by_shard = [part.reshape(*tokens, shards, part.shape[-1] // shards) for part in parts]
    return jnp.concatenate(by_shard, axis=-1).reshape(*tokens, sum(p.shape[-1] for p in parts))


def normalize(
    x: jax.Array | Stream,
    weight: jax.Array | None,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The stream's RMS norm and its total, from one kernel."""
    base, update = x if isinstance(x, Stream) else (x, None)
    if update is None:
        return jk.rms_norm(base, weight, eps=eps, implementation=implementation), base
    return jk.add_rms_norm(update, base, weight, eps=eps, implementation=implementation)


def _enter(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    first: Projection,
    eps: float,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array, Projection]:
    """A layer's input, the stream's total, and the first projection, which may do the norm."""
    base, update = x if isinstance(x, Stream) else (x, None)
    base = jnp.asarray(base)
    if update is None and norm is not None and (fused := _fuse(base, first, norm=norm, eps=eps)):
        return base, base, fused
    return *normalize(x, norm, eps=eps, implementation=implementation), first


def _leave(x: Hidden, total: jax.Array, y: jax.Array, added: bool) -> Hidden:
    stream = Stream(y) if added else Stream(total, y)
    return stream if isinstance(x, Stream) else stream.total()


def self_attention(
    x: jax.Array,
    weights: AttentionWeights,
    positions: jax.Array,
    table: jax.Array,
    *,
    num_heads: int,
    num_kv_heads: int,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    shards: int = 1,
    segment_ids: jax.Array | None = None,
    cache: jk.KVCache | None = None,
    pages: Pages | None = None,
    implementation: Implementation = None,
    **rope_options: Any,
) -> tuple[jax.Array, jk.KVCache | None]:
    """Packed QKV, RoPE, causal attention and the output projection. Returns `(y, cache)`.

    With no cache, `x` is `[..., T, width]` and the result is differentiable. With `cache` and
    `pages`, `x` is `[T, width]`, and its keys and values are stored before they are attended to.
    """
    if (cache is None) != (pages is None):
        raise ValueError("self_attention: expected both cache and pages, or neither; got one")
    if pages is not None and segment_ids is not None:
        raise ValueError("self_attention: segment_ids cannot be combined with pages")
    rotation: dict[str, Any] = dict(
        num_heads=num_heads,
        qk_norm=weights.qk_norm,
        eps=eps,
        shards=shards,
        implementation=implementation,
        **rope_options,
    )
    scores: dict[str, Any] = dict(
        scale=scale, window=window, softcap=softcap, implementation=implementation
    )

    qkv = project(x, weights.qkv, shards=shards, implementation=implementation)
    if cache is None or pages is None:
        q, k, v = jk.rope_qkv(qkv, positions, table, num_kv_heads=num_kv_heads, **rotation)
        heads = jk.attention(q, k, v, segment_ids=segment_ids, **scores)
    else:
        q, cache = jk.rope_qkv_to_cache(qkv, positions, table, cache, pages.slots, **rotation)
        heads = jk.paged_attention(
            q,
            cache,
            pages.block_tables,
            pages.context_lens,
            query_starts=pages.query_starts,
            **scores,
        )
    joined = heads.reshape(*x.shape[:-1], num_heads * q.shape[-1])
    return project(joined, weights.out, implementation=implementation), cache


def gated_mlp(
    x: jax.Array,
    weights: FeedForwardWeights,
    *,
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """Packed gate and up projections, SwiGLU, and the down projection."""
    hidden = project(
        x, weights.gate_up, activation="swiglu", shards=shards, implementation=implementation
    )
    return project(hidden, weights.down, implementation=implementation)


def attention_block(
    x: Hidden,
    norm: jax.Array | None,
    weights: AttentionWeights,
    positions: jax.Array,
    table: jax.Array,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
    **options: Any,
) -> tuple[Hidden, jk.KVCache | None]:
    """`x + self_attention(rms_norm(x, norm))` and the cache. `options` go to `self_attention`."""
    y, total, qkv = _enter(x, norm, weights.qkv, eps, implementation)
    out = _fuse(y, weights.out, residual=total)
    weights = AttentionWeights(qkv, out or weights.out, weights.qk_norm)
    y, cache = self_attention(
        y, weights, positions, table, eps=eps, implementation=implementation, **options
    )
    return _leave(x, total, y, added=out is not None), cache


def feed_forward(
    x: Hidden,
    norm: jax.Array | None,
    weights: FeedForwardWeights,
    *,
    eps: float = 1e-6,
    shards: int = 1,
    implementation: Implementation = None,
) -> Hidden:
    """`x + gated_mlp(rms_norm(x, norm))`."""
    y, total, gate_up = _enter(x, norm, weights.gate_up, eps, implementation)
    down = _fuse(y, weights.down, residual=total)
    weights = FeedForwardWeights(gate_up, down or weights.down)
    y = gated_mlp(y, weights, shards=shards, implementation=implementation)
    return _leave(x, total, y, added=down is not None)


def classify(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    head: Projection,
    *,
    index: int | jax.Array | None = -1,
    eps: float = 1e-6,
    out_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
) -> jax.Array:
    """The logits of `x[..., index, :]`: of the last token by default, and of all with `None`."""
    if index is not None:
        x = jax.tree.map(lambda rows: rows[..., index, :], x)
    y, _, head = _enter(x, norm, head, eps, implementation)
    return project(y, head, out_dtype=out_dtype, implementation=implementation)


def predict(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    head: Projection,
    *,
    index: int | jax.Array | None = -1,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """The most likely token: the argmax of `classify`."""
    logits = classify(x, norm, head, index=index, eps=eps, implementation=implementation)
    return jk.argmax(logits, implementation=implementation)
