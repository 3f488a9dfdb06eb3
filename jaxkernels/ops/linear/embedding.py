"""Rows of a dense or quantised matrix, by id."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.ops.linear import weights
from jaxkernels.ops.linear.weights import Weight
from jaxkernels.reference.linear.embedding import sum_rows, take_rows, where_rows
from jaxkernels.reference.precision import widen

# Devices may split the rows, as for a tied output head, only if the call has `row_ids`: 0, 1, 2...
# Each device then finds its first row there, and gives zeros for the ids that others hold.


def _rows(split_rows: bool) -> str:
    return "N" if split_rows else "_"


def _operand_axes(name: str, split_rows: bool, **_: Any) -> str:
    return weights.weight_axes(_rows(split_rows), "K")[name]


_OPERANDS: dict[str, Any] = {
    "ids": "...",
    "row_ids": "N",
    **{name: partial(_operand_axes, name) for name in ("weight", *Planes._fields)},
}


def _shapes(ids: Shaped, dtype: str, **weight: Any) -> Any:
    return {"y": jax.ShapeDtypeStruct((*ids.shape, weights.weight_shape(**weight)[1]), dtype)}


def _has_row(ids: jax.Array, count: int) -> jax.Array:
    return (ids >= 0) & (ids < count)


def _on_own_rows(
    look_up: Callable[..., jax.Array], ids: jax.Array, row_ids: jax.Array | None, **arguments: Any
) -> jax.Array:
    if row_ids is None:
        return look_up(ids=ids, **arguments)
    ids -= row_ids[0]
    return where_rows(_has_row(ids, row_ids.size), look_up(ids=ids, **arguments), 0)


def _scaled(rows: jax.Array, scale: float | None) -> jax.Array:
    return rows if scale is None else widen(rows) * scale


def _take(ids: jax.Array, dtype: str, scale: float | None, **weight: Any) -> jax.Array:
    if weight["qtype"] is None:
        return _scaled(take_rows(weight["weight"], ids), scale).astype(dtype)
    planes = jax.tree.map(lambda p: take_rows(p, ids), {n: weight[n] for n in Planes._fields})
    rows = _scaled(weights.as_dense(jnp.float32, **(weight | planes)), scale).astype(dtype)
    return where_rows(_has_row(ids, weight["codes"].shape[0]), rows, jnp.nan)


def _lower(backend: str, **arguments: Any) -> jax.Array:
    """XLA's own gather reads a dense matrix as fast as a kernel could, and fuses."""
    if arguments["qtype"] is not None:
        return _on_own_rows(partial(_EMBEDDING.call_kernel, backend), **arguments)
    if backend == "cpu" and arguments["weight"].dtype == jnp.bfloat16:
        # There the gather is of float32. Tied to the ids, the conversion stays fused with it;
        # otherwise XLA takes it out of a loop, and converts the whole table.
        tied = {name: arguments[name] for name in ("weight", "ids")}
        arguments |= jax.lax.optimization_barrier(tied)
    return _on_own_rows(_take, **arguments)


def _weight_grad(
    weight: jax.Array,
    ids: jax.Array,
    row_ids: jax.Array | None,
    y_grad: jax.Array,
    scale: float | None,
    **_: Any,
) -> jax.Array:
    return sum_rows(weight, ids if row_ids is None else ids - row_ids[0], _scaled(y_grad, scale))


_BACKWARD = Op(
    "embedding_backward",
    operands={"y_grad": "... K", **{n: _OPERANDS[n] for n in ("weight", "ids", "row_ids")}},
    results={"weight_grad": lambda split_rows, **_: f"{_rows(split_rows)} K | ..."},
    shapes=lambda weight, **_: {"weight_grad": weight},
    reference=_weight_grad,
    lower=lambda backend, **arguments: _weight_grad(**arguments),
)

_EMBEDDING = Op(
    "embedding",
    operands=_OPERANDS,
    results={"y": lambda split_rows, **_: "... K | N" if split_rows else "... K"},
    shapes=_shapes,
    reference=partial(_on_own_rows, _take),
    backward=Backward(_BACKWARD, {"weight": "weight_grad"}),
    lower=_lower,
)


@public(static=("dtype",))
def embedding(
    weight: Weight,
    ids: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    scale: float = 1.0,
    implementation: Implementation = None,
) -> jax.Array:
    """Looks up rows of a matrix by their ids.

    Args:
      weight: `[V, W]`, dense or quantised.
      ids: integers, `[...]`. One that is out of range gives a row of NaN.
      dtype: the result's type. By default it is a dense weight's own, and float32 otherwise.
      scale: multiplies the rows before they are rounded to `dtype`. Gemma has `sqrt(W)`.

    Returns:
      `[..., W]`.

    >>> print(jk.embedding(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0, -1])))
    [[ 3.  4.]
     [ 1.  2.]
     [nan nan]]
    """
    check = Checker("embedding")
    arguments = weights.weight_arguments(check, weight)
    ids = check.indices("ids", ids)
    dense = arguments["weight"]
    if dtype is None:
        dtype = jnp.float32 if dense is None else dense.dtype
    name = check.float_dtype("dtype", dtype).name
    count = weights.weight_shape(**arguments)[0]
    split_rows = count > 1 and weights.weight_may_be_split(0, **arguments)
    y = _EMBEDDING(
        ids=ids,
        row_ids=jnp.arange(count, dtype=jnp.int32) if split_rows else None,
        split_rows=split_rows,
        scale=None if check.number("scale", scale) == 1 else float(scale),
        dtype="float32" if name == "float64" and dense is None else name,
        implementation=implementation,
        **arguments,
    ).astype(name)
    y = weights.unpadded(y, weight)
    return where_rows(_has_row(ids, count), y, jnp.nan) if split_rows else y
