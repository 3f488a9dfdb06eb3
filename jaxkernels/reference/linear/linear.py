"""The product of activations with a dense or quantised weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels.reference.precision import widen


def matmul(a: jax.Array, b: jax.Array, axes: Any, dtype: Any = None) -> jax.Array:
    """Contracts `axes`, as `tensordot` does, in at least float32 and never in TF32.

    A 16-bit `dtype` that both factors have goes to XLA as the product's type, which saves a pass
    on a GPU. XLA's CPU back end might then add in 16 bits, so references leave it out.
    """
    if a.dtype != b.dtype:
        common = jnp.promote_types(widen(a).dtype, widen(b).dtype)
        a, b = a.astype(common), b.astype(common)
    product = jnp.tensordot(
        a,
        b,
        axes,
        precision=lax.Precision.DEFAULT if a.dtype.itemsize == 2 else lax.Precision.HIGHEST,
        preferred_element_type=a.dtype if dtype == a.dtype.name else widen(a).dtype,
    )
    return product if dtype is None else product.astype(dtype)


def add_bias(y: jax.Array, bias: jax.Array | None, share: float, dtype: Any) -> jax.Array:
    """Devices that split the input each add their `share` of the bias, and then sum."""
    if bias is not None:
        y += lax.expand_dims(widen(bias) * share, range(y.ndim - 1))
    return y.astype(dtype)


def linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, share: float, dtype: Any
) -> jax.Array:
    """`x @ weight.T + bias`."""
    return add_bias(matmul(x, weight, (-1, -1)), bias, share, dtype)
