"""The values that quantised blocks stand for."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkernels.arrays.block_formats import FORMATS, FP8, BlockFormat, Header, Planes, unpack_bits


def dequantize(planes: Planes, qtype: str, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Planes of [..., blocks, bytes] to values of [..., blocks, block_size]."""
    if qtype == FP8:
        return _fp8(planes).astype(dtype)
    fmt = FORMATS[qtype]
    levels = _levels(planes, fmt).astype(jnp.float32)
    scale, minimum = _scale_and_minimum(planes.scales, fmt.header)
    groups = levels.reshape(*scale.shape, fmt.group_size)
    values = scale[..., None] * groups
    if minimum is not None:
        values -= minimum[..., None]
    return values.reshape(levels.shape).astype(dtype)


def _fp8(planes: Planes) -> jax.Array:
    values = lax.bitcast_convert_type(planes.codes, jnp.float8_e4m3fn).astype(jnp.float32)
    scales = lax.bitcast_convert_type(planes.scales, jnp.float32)
    runs_a_group = values.shape[-2] // max(scales.shape[-1], 1)
    return values * jnp.repeat(scales, runs_a_group, -1)[..., None]


def _levels(planes: Planes, fmt: BlockFormat) -> jax.Array:
    codes = unpack_bits(planes.codes, fmt.low.bits)
    if fmt.high is not None and planes.high_bits is not None:
        codes |= unpack_bits(planes.high_bits, fmt.high.bits) << fmt.low.bits
    if fmt.levels is not None:
        table = [jnp.full_like(codes, level, jnp.int8) for level in fmt.levels]
        return lax.select_n(codes.astype(jnp.int32), *table)
    return lax.bitcast_convert_type(codes, jnp.int8) - fmt.zero


def _scale_and_minimum(header: jax.Array, kind: Header) -> tuple[jax.Array, jax.Array | None]:
    """Float32 [..., blocks, groups] each."""

    def half(offset: int) -> jax.Array:
        value = lax.bitcast_convert_type(header[..., offset : offset + 2], jnp.float16)
        return value.astype(jnp.float32)[..., None]

    def times(value: jax.Array, factors: jax.Array) -> jax.Array:
        return value * factors.astype(jnp.float32)

    match kind:
        case Header.SCALE:
            return half(0), None
        case Header.SCALE_OFFSET:
            return half(0), -half(2)
        case Header.EXPONENT:
            exponent = header.astype(jnp.int32)
            bits = jnp.where(exponent < 2, 1 << (exponent + 21), (exponent - 1) << 23)
            return lax.bitcast_convert_type(bits, jnp.float32), None
        case Header.SIGNED_FACTORS:
            return times(half(0), lax.bitcast_convert_type(header[..., 2:], jnp.int8)), None
        case Header.BYTE_PAIRS:
            return times(half(0), header[..., 4::2]), times(half(2), header[..., 5::2])
        case Header.NIBBLE_PAIRS:
            return times(half(0), header[..., 4:] & 15), times(half(2), header[..., 4:] >> 4)
