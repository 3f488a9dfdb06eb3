"""A matrix product and the work around it. Only this file decides what shares its kernel."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkernels as jk
from jaxkernels._core import Implementation
from jaxkernels.blocks._stream import AnyNorm, Norm, Stream
from jaxkernels.ops.linear.linear import fuses
from jaxkernels.ops.swiglu import Activation, activate
from jaxkernels.reference.linear.linear import add_bias
from jaxkernels.reference.precision import widen

Matrix = jax.Array | jk.QuantizedTensor


class Linear(NamedTuple):
    """A weight `[out, in]`, or a tuple of them whose results are packed, and a bias for it all.

    >>> from jaxkernels import blocks
    >>> head = blocks.Linear(jnp.ones((100, 16)), bias=jnp.zeros(100))
    >>> blocks.classify(jnp.ones((5, 16)), None, head).shape
    (100,)
    """

    weight: Matrix | tuple[Matrix, ...]
    bias: jax.Array | None = None


# A callable is a framework's own layer, or an adapter around one.
Projection = Matrix | tuple[Matrix, ...] | Linear | Callable[[jax.Array], jax.Array]


def project(
    x: jax.Array,
    projection: Projection,
    *,
    norm: AnyNorm | None = None,
    activation: Activation | None = None,
    post_norm: AnyNorm | None = None,
    residual: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    shards: int = 1,
    implementation: Implementation = None,
) -> Any:
    """`post_norm(activation(projection(norm(x))))`, for any kind of projection.

    With `residual` the result is their sum, as a `Stream`: already added if a kernel here could do
    that too, and otherwise left for the next norm. Separate weights are packed as `shards` says.
    """
    weight: Any
    weight, bias = projection if isinstance(projection, Linear) else (projection, None)
    is_matrix = not (callable(weight) or isinstance(weight, tuple | list))
    has_room = is_matrix and fuses(x, weight)

    shared: dict[str, Any] = {}
    if (
        has_room
        and isinstance(norm, Norm)
        and norm.weight is not None
        and norm.implementation in (None, implementation)
    ):
        shared.update(norm=norm.weight, eps=norm.eps, norm_offset=norm.weight_offset)
    elif norm is not None:
        x = norm(x).astype(x.dtype)
    if has_room and post_norm is None:
        shared["residual"] = residual

    linear = functools.partial(jk.linear, x, out_dtype=out_dtype, implementation=implementation)
    if is_matrix:
        y = linear(
            weight, bias, activation=activation, shards=shards if activation else 1, **shared
        )
    else:
        y = weight(x) if callable(weight) else pack([linear(part) for part in weight], shards)
        y = y if bias is None else add_bias(widen(y), bias, 1.0, y.dtype)
        y = y.astype(x.dtype if out_dtype is None else out_dtype)
        if activation:
            y = activate(y, activation, shards=shards, implementation=implementation)

    if isinstance(post_norm, Norm) and residual is not None:
        return Stream(post_norm(y, residual))
    y = y if post_norm is None else post_norm(y).astype(y.dtype)
    if residual is None:
        return y
    return Stream(y) if "residual" in shared else Stream(residual, y)


def pack(parts: Sequence[jax.Array], shards: int) -> jax.Array:
    tokens = parts[0].shape[:-1]
    by_shard = [part.reshape(*tokens, shards, part.shape[-1] // shards) for part in parts]
    return jnp.concatenate(by_shard, axis=-1).reshape(*tokens, sum(p.shape[-1] for p in parts))


def unpack(x: jax.Array, sizes: Sequence[int], shards: int) -> list[jax.Array]:
    """The inverse of `pack`."""
    tokens, cuts = x.shape[:-1], [cut // shards for cut in itertools.accumulate(sizes[:-1])]
    if shards == 1:
        return jnp.split(x, cuts, -1)
    parts = jnp.split(x.reshape(*tokens, shards, sum(sizes) // shards), cuts, -1)
    return [part.reshape(*tokens, size) for part, size in zip(parts, sizes, strict=True)]
