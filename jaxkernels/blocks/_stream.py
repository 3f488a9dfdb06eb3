"""The residual stream, and the norms by which a sublayer leaves and rejoins it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

import jaxkernels as jk
from jaxkernels._core import Implementation


class _Terms(NamedTuple):
    base: jax.Array
    update: jax.Array | None = None


class Stream(_Terms):
    """The activations between blocks, as a sum that is still to be done: `base + update`.

    A block that is given a `Stream` returns one. It leaves its residual addition to the kernel of
    the next norm, which saves a pass over memory. Both terms are `[..., W]`, and `update` may be
    `None`. The result has the structure of the input, so a `Stream` can be a scan's carry.

    >>> from jaxkernels import blocks
    >>> weights = blocks.FeedForwardWeights(gate_up=jnp.ones((64, 16)), down=jnp.ones((16, 32)))
    >>> stream = blocks.Stream(jnp.ones((5, 16)))
    >>> for _ in range(2):
    ...     stream = blocks.feed_forward(stream, jnp.ones(16), weights)
    >>> stream.total().shape
    (5, 16)
    """

    # `same_kind` may have to add the terms, to keep a scan's structure. It leaves the originals
    # here, so that the next block can still fuse the addition. They are no pytree leaves, and so
    # last only within one trace.
    _unmerged: "Stream | None" = None

    def total(self) -> jax.Array:
        """`base + update`, as one array of `[..., W]`."""
        return self.base if self.update is None else self.base + self.update


# A block returns the kind it was given.
Hidden = TypeVar("Hidden", jax.Array, Stream)


def as_stream(x: jax.Array | Stream) -> Stream:
    return (x._unmerged or x) if isinstance(x, Stream) else Stream(x)


def same_kind(x: Hidden, stream: Stream) -> Hidden:
    """`stream` with the structure of `x`, so that a scan can carry it."""
    if not isinstance(x, Stream):
        return stream.total()
    if (x.update is None) == (stream.update is None):
        return stream
    result = Stream(stream.total(), None if x.update is None else jnp.zeros_like(stream.base))
    result._unmerged = stream
    return result


def normalize(
    x: jax.Array | Stream,
    weight: jax.Array | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The stream's RMS norm and its total, from one kernel."""
    base, update = as_stream(x)
    if update is None:
        return Norm(weight, eps, weight_offset, implementation)(base), base
    return jk.add_rms_norm(
        update, base, weight, eps=eps, weight_offset=weight_offset, implementation=implementation
    )


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm, in a form that a neighbouring kernel can take over."""

    weight: jax.Array | None
    eps: float
    weight_offset: float
    implementation: Implementation

    def __call__(self, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        return jk.rms_norm(x, residual=residual, **vars(self))


# A `Norm`, or any other function, which then runs on its own.
AnyNorm = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Branch:
    """The work around a sublayer `f`, which is `residual + post_norm(f(norm(x)))`.

    The sublayer hands `norm` to its first projection, and the other two to its last. What is None
    is left out, or already done.
    """

    x: jax.Array
    norm: AnyNorm | None = None
    residual: jax.Array | None = None
    post_norm: AnyNorm | None = None

    def normed(self) -> jax.Array:
        """For a sublayer in which several projections take `x`."""
        return self.x if self.norm is None else self.norm(self.x).astype(self.x.dtype)


def branch_off(x: jax.Array | Stream, norm: AnyNorm, post_norm: AnyNorm | None = None) -> Branch:
    """A branch of the stream. An addition that is still to be done takes the norm with it."""
    stream = as_stream(x)
    if stream.update is not None and isinstance(norm, Norm):
        normed, total = normalize(stream, **vars(norm))
        return Branch(normed, None, total, post_norm)
    total = jnp.asarray(stream.total())
    return Branch(total, norm, total, post_norm)


def branch_by_weights(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    post_norm: jax.Array | None,
    eps: float,
    norm_offset: float,
    implementation: Implementation,
) -> Branch:
    """`branch_off`, for norms that are given as their weights."""
    first, last = (Norm(weight, eps, norm_offset, implementation) for weight in (norm, post_norm))
    return branch_off(x, first, None if post_norm is None else last)
