"""Rounding to Q8_0 and Q4_0, with ggml's float32 steps in ggml's order, for the same bytes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels.arrays.block_formats import Planes, pack_bits
from jaxkernels.reference.precision import round_to


def quantize(blocks: jax.Array, qtype: str) -> Planes:
    """Values of [..., blocks, 32] to planes. A block with a NaN or an infinity reads back NaN."""
    blocks = blocks.astype(jnp.float32)
    magnitudes = jnp.abs(blocks)
    finite = jnp.isfinite(blocks).all(axis=-1, keepdims=True)
    if qtype == "Q8_0":
        scale = _divide(magnitudes.max(axis=-1, keepdims=True), 127.0)
        levels = lax.round(blocks * _reciprocal(scale), lax.RoundingMethod.AWAY_FROM_ZERO)
        codes = lax.bitcast_convert_type(levels.astype(jnp.int8), jnp.uint8)
    else:
        # The first value of the largest magnitude gets level −8.
        first = jnp.argmax(magnitudes, axis=-1, keepdims=True)
        lanes = lax.broadcasted_iota(first.dtype, blocks.shape, blocks.ndim - 1)
        scale = jnp.where(lanes == first, blocks, -jnp.inf).max(axis=-1, keepdims=True) * -0.125
        # Clipping between the product and the sum also keeps XLA from fusing the two roundings.
        levels = jnp.minimum(blocks * _reciprocal(scale), 7.0) + 8.5
        codes = pack_bits(levels.astype(jnp.uint8), 4)
    scale = round_to(jnp.where(finite, scale, jnp.nan), jnp.float16)
    header = lax.bitcast_convert_type(scale[..., 0], jnp.uint8)
    return Planes(jnp.where(finite, codes, 0), None, header)


def _reciprocal(scale: jax.Array) -> jax.Array:
    return jnp.where(scale == 0, 0.0, jnp.copysign(_divide(1.0, jnp.abs(scale)), scale))


def _divide(a: jax.Array | float, b: jax.Array | float) -> jax.Array:
    """The correctly rounded float32 a / b, for a ≥ 0 and b > 0, by long division.

    XLA's own quotient may be a bit off: it is approximate on GPUs, and a product with the
    reciprocal where b is a constant. That bit decides some codes.
    """
    a_bits, b_bits = (
        lax.bitcast_convert_type(jnp.asarray(v, jnp.float32), jnp.int32) for v in (a, b)
    )
    remainder, divisor = (bits & 0x7FFFFF | 0x800000 for bits in (a_bits, b_bits))
    below_one = (remainder < divisor).astype(jnp.int32)
    exponent = (a_bits >> 23) - (b_bits >> 23) - below_one + 127
    remainder <<= below_one
    quotient = jnp.zeros_like(remainder)
    for _ in range(4):  # Six bits a step; a quotient is never halfway between two floats.
        digits, remainder = lax.div(remainder << 6, divisor), lax.rem(remainder << 6, divisor)
        quotient = (quotient << 6) + digits
    bits = ((exponent - 1) << 23) + ((quotient + 1) >> 1)
    return jnp.where(exponent > 0, lax.bitcast_convert_type(bits, jnp.float32), 0.0)
