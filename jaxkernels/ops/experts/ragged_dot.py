"""`ragged_dot`: consecutive groups of rows, each times its own matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels._core.sharding.explicit import may_be_split
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.ops.experts.grouped import Groups
from jaxkernels.reference.experts import experts as reference
from jaxkernels.reference.precision import gradients, wide_dtype


def _shapes(lhs: Shaped, rhs: Shaped, dtype: str, **_: Any) -> Any:
    return {"y": like(lhs, shape=(*lhs.shape[:-1], rhs.shape[2]), dtype=dtype)}


def _groups(backend: str, lhs: Shaped, group_sizes: jax.Array) -> Groups:
    """With batch axes a group's rows are not consecutive, so they are sorted."""
    count, rows = group_sizes.shape[-1], lhs.shape[-2]
    starts, fill = reference.group_starts(group_sizes, rows)
    if group_sizes.ndim == 1:
        return Groups(backend, count, (rows,), starts, fill=fill)
    groups = Groups.sorted(backend, count, reference.group_ids(starts, rows))
    return groups._replace(fill=jnp.zeros(1, jnp.float32))


def _stack(rhs: jax.Array) -> dict[str, Any]:
    return {"weight": rhs, **dict.fromkeys((*Planes._fields, "qtype"))}


def _lower(backend: str, lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, dtype: str) -> Any:
    if 0 in lhs.shape + rhs.shape:
        return reference.ragged_dot(lhs, rhs, group_sizes, dtype)
    y = _groups(backend, lhs, group_sizes).product(lhs, _stack(rhs), dtype, transposed=True)["y"]
    if group_sizes.ndim == 1:
        return y
    _, nan_if_bad = reference.group_starts(group_sizes, lhs.shape[-2])  # for each of the batch
    return y + nan_if_bad[..., None].astype(dtype)


def _gradients(
    backend: str | None,
    y_grad: jax.Array,
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    wrt: tuple[str, ...],
    **_: Any,
) -> tuple[jax.Array | None, ...]:
    if backend is None or 0 in lhs.shape + rhs.shape:
        wide = wide_dtype(lhs.dtype).name
        multiply = partial(reference.ragged_dot, group_sizes=group_sizes, dtype=wide)
        lhs_grad, rhs_grad = gradients(multiply, y_grad, lhs, rhs)
    else:
        groups = _groups(backend, lhs, group_sizes)._replace(fill=jnp.zeros(1, jnp.float32))
        # A float32 result of bfloat16 factors need not make the backward products float32.
        y_grad = y_grad.astype(lhs.dtype) if lhs.dtype == jnp.bfloat16 else y_grad
        lhs_grad = groups.product(y_grad, _stack(rhs), lhs.dtype)["y"]
        rhs_grad = groups.outer(lhs, y_grad, rhs.dtype)
    return (
        lhs_grad.astype(lhs.dtype) if "lhs" in wrt else None,
        rhs_grad.astype(rhs.dtype) if "rhs" in wrt else None,
    )


_OPERANDS = {"lhs": "... _ K", "rhs": "_ K N", "group_sizes": "... _"}

_BACKWARD = Op(
    "ragged_dot_backward",
    operands={"y_grad": "... _ N", **_OPERANDS},
    results={"lhs_grad": "... _ K | N", "rhs_grad": "_ K N | ..."},
    shapes=lambda wrt, **arguments: {f"{name}_grad": arguments[name] for name in wrt},
    reference=partial(_gradients, None),
    lower=_gradients,
)

_RAGGED_DOT = Op(
    "ragged_dot",
    operands=_OPERANDS,
    results={"y": "... _ N | K"},
    shapes=_shapes,
    reference=reference.ragged_dot,
    backward=Backward(_BACKWARD, {"lhs": "lhs_grad", "rhs": "rhs_grad"}),
    lower=_lower,
)


@public()
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: the first `group_sizes[0]` rows of `lhs` times `rhs[0]`, and so on.

    Args:
      lhs: `[M, in]`. It and `group_sizes` may have the same batch axes in front.
      rhs: `[E, in, out]`.
      group_sizes: `[E]`. If one is negative, or their sum is over `M`, the whole result is NaN.
      preferred_element_type: the result's type, by default that of `lhs`.

    Returns:
      `[M, out]`. Rows past the last group are zeros. It is differentiable in `lhs` and `rhs`.

    >>> rhs = jnp.array([[[10.0]], [[20.0]]])  # two matrices of 1 × 1
    >>> print(jk.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([2, 1])).ravel())
    [10. 10. 20.  0.]
    """
    check = Checker("ragged_dot")
    lhs, rhs = check.floats("lhs", lhs, min_rank=2), check.floats("rhs", rhs)
    fits = rhs.ndim == 3 and rhs.shape[1] == lhs.shape[-1] and rhs.shape[0] > 0
    check.that(
        fits, "rhs", f"be [E, {lhs.shape[-1]}, out], with E at least 1", f"shape {rhs.shape}"
    )
    sizes = check.indices("group_sizes", group_sizes)
    check.shape("group_sizes", sizes, (*lhs.shape[:-2], rhs.shape[0]))
    wanted = lhs.dtype if preferred_element_type is None else preferred_element_type
    dtype = check.float_dtype("preferred_element_type", wanted)
    # Partial sums cross devices unrounded.
    is_split = may_be_split(lhs, -1) or may_be_split(rhs, 1)
    summed = wide_dtype(dtype) if is_split else dtype
    y = _RAGGED_DOT(
        lhs=lhs, rhs=rhs, group_sizes=sizes, dtype=summed.name, implementation=implementation
    )
    return y.astype(dtype)
