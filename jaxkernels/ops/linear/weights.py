"""A dense or quantised [out, in] weight, as operands of an op."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker
from jaxkernels.arrays.block_formats import FORMATS, Planes
from jaxkernels.arrays.quantized_tensor import QuantizedTensor, planes_of
from jaxkernels.reference.linear import dequantize

Weight = ArrayLike | QuantizedTensor


def weight_axes(rows: str, columns: str) -> dict[str, str]:
    """`weight` is present if the matrix is dense, the planes if it is quantised."""
    return {"weight": f"{rows} {columns}", **dict.fromkeys(Planes._fields, f"{rows} {columns} _")}


def weight_arguments(check: Checker, weight: Weight) -> dict[str, Any]:
    """The operands in `weight_axes`, and the option `qtype`."""
    if isinstance(weight, QuantizedTensor):
        return {"weight": None, **planes_of(check.op, weight)._asdict(), "qtype": weight.qtype}
    dense = check.floats("weight", weight)
    check.that(dense.ndim == 2, "weight", "be a matrix, [out, in]", f"shape {dense.shape}")
    return {"weight": dense, **dict.fromkeys(Planes._fields), "qtype": None}


def weight_shape(weight: Any, codes: Any, qtype: str | None, **_: Any) -> tuple[int, int]:
    if qtype is None:
        return weight.shape
    return codes.shape[-3], codes.shape[-2] * FORMATS[qtype].block_size


def as_dense(
    dtype: DTypeLike, weight: Any, codes: Any, high_bits: Any, scales: Any, qtype: Any, **_: Any
) -> jax.Array:
    """The reference's matrix: the dense weight as it is, or the planes' values in `dtype`."""
    if qtype is None:
        return weight
    values = dequantize.dequantize(Planes(codes, high_bits, scales), qtype, dtype)
    return values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])


def may_be_split(array: jax.Array, axis: int) -> bool:
    """Whether devices split this axis, or a mesh with Auto axes leaves XLA free to."""
    sharding = jax.typeof(array).sharding
    mesh = sharding.mesh
    is_split = sharding.spec.partitions[axis] is not None
    return is_split or any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def weight_may_be_split(axis: int, weight: Any, codes: Any, qtype: str | None, **_: Any) -> bool:
    """`may_be_split`, for the rows (0) or the columns (1) of either kind of weight."""
    return may_be_split(weight if qtype is None else codes, axis)
