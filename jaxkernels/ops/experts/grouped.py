"""The kernels that `experts` and `ragged_dot` are lowered to.

Rows belong to groups, and each group has a matrix. Rows stay where they are; the kernels gather and
scatter them by a list.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxkernels._core import CONSTANTS, call_handler
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.ops.linear import product
from jaxkernels.ops.linear.weights import weight_shape
from jaxkernels.reference.experts.experts import fitted

_ROWS_WORTH_NARROWING = 16  # in each group


class Groups(NamedTuple):
    """`shape` is that of the rows. Either `ids` names each row's group, or group `g` has the places
    from `starts[g]` up to `starts[g + 1]`, and `order`, if there is one, the row at each place."""

    backend: str
    number: int  # of groups
    shape: tuple[int, ...]
    starts: jax.Array | None = None
    order: jax.Array | None = None
    ids: jax.Array | None = None
    fill: jax.Array | None = None  # the result for rows in no group, which are otherwise not set
    exact: bool | None = None

    @staticmethod
    def sorted(backend: str, count: int, ids: jax.Array) -> "Groups":
        shapes = {"order": ids, "starts": ShapeDtypeStruct((count + 1,), jnp.int32)}
        return Groups(
            backend,
            count,
            ids.shape,
            **call_handler("group_rows", {"ids": ids}, shapes, groups=count),
        )

    def _copies(self, x: jax.Array) -> int:
        """An input that lacks the rows' last axis serves each row along it."""
        return self.shape[-1] if x.ndim == len(self.shape) else 1

    def product(
        self,
        x: jax.Array,
        stack: dict[str, Any],
        dtype: Any,
        *,
        transposed: bool = False,
        bias: jax.Array | None = None,
        bias_share: float = 1.0,
        gating: dict[str, Any] | None = None,
        keeps_halves: bool = False,
    ) -> dict[str, jax.Array]:
        """`y = matrix @ x + bias` for each row, and with `gating` its activation, `hidden`.

        `stack` has the matrices and their options. They are `[E, out, in]`, unless `transposed`.
        """
        outputs, inputs = weight_shape(**stack)[:: -1 if transposed else 1]
        x, dense, is_cpu = fitted(x, inputs), stack["weight"], self.backend == "cpu"
        rows = math.prod(self.shape)
        is_many = jax.export.is_symbolic_dim(rows) or rows >= _ROWS_WORTH_NARROWING * self.number
        if not is_cpu and dense is None:
            x = x.astype(jnp.bfloat16)
        elif not is_cpu and is_many:
            dense = product.narrowed(dense, x)
        int8 = None if dense is not None else bool(stack["int8"]) and not transposed

        results: dict[str, Any] = {}
        if is_cpu or keeps_halves or not gating:
            results["y"] = ShapeDtypeStruct((*self.shape, outputs), dtype)
        if gating:
            results["hidden"] = ShapeDtypeStruct((*self.shape, outputs // 2), dtype)
        most = ShapeDtypeStruct(
            (jax.core.min_dim(rows, CONSTANTS["grouped_cpu_rows"]), inputs), dtype
        )
        places = {"starts": self.starts, "order": self.order, "ids": self.ids, "fill": self.fill}
        planes = {name: stack[name] for name in Planes._fields}
        return call_handler(
            "grouped_product",
            {"x": x, "weight": dense, **planes, "bias": bias, **places},
            results | product.scratch(self.backend, most, int8),
            copies=self._copies(x),
            transposed=transposed,
            qtype=stack["qtype"],
            int8=int8,
            exact=self.exact,
            bias_share=None if bias is None else bias_share,
            **gating or {},
        )

    def outer(self, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        """For each group, the sum over its rows of the outer products of `a` and `b`."""
        y = ShapeDtypeStruct((self.number, a.shape[-1], b.shape[-1]), dtype)
        options = {"a_copies": self._copies(a), "b_copies": self._copies(b)}
        operands = {"a": a, "b": b, "starts": self.starts, "order": self.order}
        return call_handler("grouped_outer", operands, {"y": y}, **options)["y"]


def combine(
    rows: jax.Array,
    ids: jax.Array,
    experts: int,
    dtype: Any,
    weights: Any = None,
    residual: Any = None,
) -> jax.Array:
    """Each token's weighted sum of its rows, `[..., K, W]`, without those of no expert."""
    y = ShapeDtypeStruct((*ids.shape[:-1], rows.shape[-1]), dtype)
    operands = {"rows": rows, "ids": ids, "weights": weights, "residual": residual}
    return call_handler("combine", operands, {"y": y}, experts=experts)["y"]
