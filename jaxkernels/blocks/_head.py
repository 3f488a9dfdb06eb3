"""From the stream to logits."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkernels as jk
from jaxkernels._core import Implementation, saturate_indices
from jaxkernels.blocks._projection import Projection, project
from jaxkernels.blocks._stream import AnyNorm, Norm, Stream, as_stream, branch_off


def logits_of(
    x: jax.Array | Stream,
    norm: AnyNorm,
    head: Projection,
    index: int | jax.Array | None,
    out_dtype: DTypeLike,
    implementation: Implementation,
) -> jax.Array:
    """`classify`, for any kind of norm."""
    if index is not None:
        x = jax.tree.map(lambda rows: _rows_at(jnp.asarray(rows), index), as_stream(x))
    branch = branch_off(x, norm)
    return project(
        branch.x, head, norm=branch.norm, out_dtype=out_dtype, implementation=implementation
    )


def _rows_at(rows: jax.Array, index: int | jax.Array) -> jax.Array:
    if isinstance(index, int) and index in (0, -1):  # which are always in range
        return rows[..., index, :]
    return rows.at[..., saturate_indices(index), :].get(mode="fill")


def classify(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    head: Projection,
    *,
    index: int | jax.Array | None = -1,
    eps: float = 1e-6,
    out_dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    norm_offset: float = 0.0,
) -> jax.Array:
    """A model's last norm and output head, which give the logits of the next token.

    Args:
      x: `[..., T, W]`, or a `Stream` of that shape.
      norm: the norm's weight, `[W]`, or `None` for a norm that has none.
      head: a projection of `[vocab, W]`.
      index: which of the `T` tokens to take: one, an array of several, or `None` for all. An index
        out of range gives NaN.
      norm_offset: is added to the weight `norm`.

    Returns:
      `[..., vocab]` for one token, and `[..., tokens, vocab]` for several or all.

    >>> from jaxkernels import blocks
    >>> x, norm, head = jnp.ones((2, 5, 16)), jnp.ones(16), jnp.ones((100, 16))
    >>> blocks.classify(x, norm, head).shape, blocks.classify(x, norm, head, index=None).shape
    ((2, 100), (2, 5, 100))
    """
    last_norm = Norm(norm, eps, norm_offset, implementation)
    return logits_of(x, last_norm, head, index, out_dtype, implementation)


def predict(
    x: jax.Array | Stream,
    norm: jax.Array | None,
    head: Projection,
    *,
    index: int | jax.Array | None = -1,
    eps: float = 1e-6,
    implementation: Implementation = None,
    norm_offset: float = 0.0,
) -> jax.Array:
    """The most likely next token: the argmax of `classify`. `[..., T, W]` gives int32 `[...]`.

    >>> from jaxkernels import blocks
    >>> head = jnp.zeros((100, 16)).at[42].set(1)
    >>> print(blocks.predict(jnp.ones((2, 5, 16)), jnp.ones(16), head))
    [42 42]
    """
    logits = classify(
        x, norm, head, index=index, eps=eps, implementation=implementation, norm_offset=norm_offset
    )
    return jk.argmax(logits, implementation=implementation)
