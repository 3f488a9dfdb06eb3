"""A dense or quantised [out, in] weight, as operands of an op."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker
from jaxkernels._core.sharding.explicit import may_be_split
from jaxkernels.arrays.block_formats import FP8, Planes, block_size
from jaxkernels.arrays.quantized_tensor import QuantizedTensor, planes_of
from jaxkernels.ops.linear.int8 import DEFAULT as INT8_DEFAULT
from jaxkernels.reference.linear import dequantize

Weight = ArrayLike | QuantizedTensor


def weight_axes(rows: str, columns: str) -> dict[str, str]:
    """`weight` is present if the matrix is dense, the planes if it is quantised."""
    return {"weight": f"{rows} {columns}", **dict.fromkeys(Planes._fields, f"{rows} {columns} _")}


def product_axes(rows: str, columns: str) -> dict[str, Any]:
    """`weight_axes`, for an op with the option `transposed`."""

    def dense(transposed: bool | None, **_: Any) -> str:
        return f"{columns} {rows}" if transposed else f"{rows} {columns}"

    return {**weight_axes(rows, columns), "weight": dense}


def weight_arguments(check: Checker, weight: Weight) -> dict[str, Any]:
    """The operands in `weight_axes`, and the option `qtype`."""
    if isinstance(weight, QuantizedTensor):
        return {"weight": None, **planes_of(check.op, weight)._asdict(), "qtype": weight.qtype}
    dense = check.floats("weight", weight)
    check.that(dense.ndim == 2, "weight", "be a matrix, [out, in]", f"shape {dense.shape}")
    return {"weight": dense, **dict.fromkeys(Planes._fields), "qtype": None}


def product_arguments(
    check: Checker, x: jax.Array, weight: Weight, transposed: bool, allow_int8: bool | None
) -> dict[str, Any]:
    """`weight_arguments` for a product with `x`, and the options `transposed` and `int8`."""
    arguments = weight_arguments(check, weight)
    if check.flag("transposed", transposed):
        check.that(not arguments["qtype"], "weight", "be dense to be transposed", weight)
    arguments.update(
        transposed=transposed or None, int8=int8(check, arguments["qtype"], allow_int8)
    )
    width = weight_shape(**arguments)[1] - padding_of(weight)
    if x.shape[-1] != width:
        shape = arguments["weight"].shape if transposed else (weight_shape(**arguments)[0], width)
        expected = f"have a last axis of {width}, for a weight of shape {shape}"
        check.fail("x", expected, f"shape {x.shape}")
    return arguments


def int8(check: Checker, qtype: str | None, allow_int8: bool | None) -> bool | None:
    """Whether kernels may round the other factor to int8. It is None for a dense weight."""
    allowed = INT8_DEFAULT.value if allow_int8 is None else check.flag("allow_int8", allow_int8)
    return None if qtype is None else allowed and qtype != FP8


def padding_of(weight: Any) -> int:
    """The columns that a weight's planes have beyond its shape."""
    return weight.padding if isinstance(weight, QuantizedTensor) else 0


def padded(x: jax.Array, weight: Any) -> jax.Array:
    """`x`, as wide as the weight's planes."""
    padding = padding_of(weight)
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)]) if padding else x


def unpadded(rows: jax.Array, weight: Any) -> jax.Array:
    return rows[..., : -padding_of(weight)] if padding_of(weight) else rows


def weight_shape(
    weight: Any, codes: Any, qtype: str | None, transposed: bool | None = None, **_: Any
) -> tuple[int, int]:
    """The rows and columns of the matrix, or of each expert's, with any padding."""
    if qtype is None:
        return weight.shape[:-3:-1] if transposed else weight.shape[-2:]
    return codes.shape[-3], codes.shape[-2] * block_size(qtype)


def as_dense(
    dtype: DTypeLike, weight: Any, codes: Any, high_bits: Any, scales: Any, qtype: Any, **_: Any
) -> jax.Array:
    """The reference's matrix: the dense weight as it is, or the planes' values in `dtype`."""
    if qtype is None:
        return weight
    values = dequantize.dequantize(Planes(codes, high_bits, scales), qtype, dtype)
    return values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])


def matrix_of(weight: Any, codes: Any, **_: Any) -> jax.Array:
    """An array whose first axes are the weight's."""
    return codes if weight is None else weight


def weight_may_be_split(
    axis: int, weight: Any, codes: Any, qtype: str | None, transposed: bool | None = None, **_: Any
) -> bool:
    """`may_be_split`, for the rows (0) or the columns (1) of any kind of weight."""
    return may_be_split(weight if qtype is None else codes, 1 - axis if transposed else axis)
