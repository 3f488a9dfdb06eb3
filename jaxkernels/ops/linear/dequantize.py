"""From quantised blocks to floats."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkernels._core import Checker, Implementation, Op, public
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.arrays.quantized_tensor import QuantizedTensor, planes_of
from jaxkernels.ops.linear.weights import as_dense, unpadded, weight_axes, weight_shape


def _shapes(dtype: str, rows: tuple[int, int] | None, **weight: Any) -> Any:
    leading = (rows[1] - rows[0],) if rows else weight["codes"].shape[:-2]
    return {"y": jax.ShapeDtypeStruct((*leading, weight_shape(**weight)[1]), dtype)}


_DEQUANTIZE = Op(
    "dequantize",
    # `after` and the option `rows` are for `dequantize_slab` alone.
    operands={**weight_axes("...", "K"), "after": "..."},
    results={"y": "... K"},
    shapes=_shapes,
    reference=as_dense,
)


def dequantize_slab(
    backend: str, rows: tuple[int, int], dtype: Any, after: jax.Array, **weight: Any
) -> jax.Array:
    """A range of rows, from inside another op's lowering, with no copy of their blocks.

    The kernel ignores `after`. Depending on it keeps XLA from dequantising every weight of a model
    early, or once for both passes, and holding them all.
    """
    planes = {name: weight[name] for name in (*Planes._fields, "qtype")}
    name = jnp.dtype(dtype).name
    return _DEQUANTIZE.call_kernel(backend, **planes, rows=rows, dtype=name, after=after)


@public(static=("dtype",))
def dequantize(
    weight: QuantizedTensor,
    dtype: DTypeLike = jnp.float32,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """A quantised weight's values, as a dense `[out, in]` array, or `[E, out, in]` for experts.

    They are exact in float32, and rounded once for a narrower `dtype`.

    >>> weight = jk.quantize(jnp.full((2, 32), 127.0), "Q8_0")
    >>> print(jk.dequantize(weight)[:, :2])
    [[127. 127.]
     [127. 127.]]
    """
    check = Checker("dequantize")
    planes = planes_of(check.op, weight, (2, 3))._asdict()
    name = check.float_dtype("dtype", dtype).name
    exact = "float32" if name == "float64" else name
    y = _DEQUANTIZE(
        **planes, qtype=weight.qtype, dtype=exact, rows=None, implementation=implementation
    )
    return unpadded(y, weight).astype(name)
