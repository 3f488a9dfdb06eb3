"""From floats to quantised blocks."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, Op, Shaped, public
from jaxkernels.arrays.block_formats import FORMATS, RUN
from jaxkernels.arrays.quantized_tensor import QuantizedTensor, block_count, qtype_name
from jaxkernels.reference.linear import quantize as reference


def _shapes(weight: Shaped, qtype: str) -> Any:
    *rows, width = weight.shape
    code_bytes, _, header_bytes = FORMATS[qtype].plane_bytes
    return {
        "codes": jax.ShapeDtypeStruct((*rows, width // RUN, code_bytes), jnp.uint8),
        "scales": jax.ShapeDtypeStruct((*rows, width // RUN, header_bytes), jnp.uint8),
    }


def _reference(weight: jax.Array, qtype: str) -> tuple[jax.Array, jax.Array]:
    *rows, width = weight.shape
    planes = reference.quantize(weight.reshape(*rows, width // RUN, RUN), qtype)
    return planes.codes, planes.scales


_QUANTIZE = Op(
    "quantize",
    operands={"weight": "... K"},
    results={"codes": "... K _", "scales": "... K _"},
    shapes=_shapes,
    reference=_reference,
)


@public(static=("qtype",))
def quantize(
    weight: ArrayLike, qtype: str | enum.Enum, *, implementation: Implementation = None
) -> QuantizedTensor:
    """Rounds a dense weight to 8 or 4 bits a value, giving the same bytes as ggml.

    Args:
      weight: `[out, in]`, or `[E, out, in]` for `experts`. `in` must be a multiple of 32.
      qtype: "Q8_0" or "Q4_0". Each block of 32 values gets one scale.

    Returns:
      A `QuantizedTensor` of that shape. A block with a NaN or an infinity reads back as NaN.

    >>> weight = jk.quantize(jnp.ones((4, 64)), "Q4_0")
    >>> weight, weight.nbytes
    (QuantizedTensor(Q4_0, shape=(4, 64)), 144)
    """
    check = Checker("quantize")
    name = qtype_name(check.op, qtype, ("Q8_0", "Q4_0"))
    weight = check.floats("weight", weight)
    expected = "be a matrix, [out, in], or one for each expert"
    check.that(weight.ndim in (2, 3), "weight", expected, f"shape {weight.shape}")
    block_count(check.op, "weight", weight.shape[-1], name)
    codes, scales = _QUANTIZE(weight=weight, qtype=name, implementation=implementation)
    return QuantizedTensor(codes, None, scales, name)
