"""FlashMLA's FP8 pages, as DeepSeek-V4 uses them.

A page of n tokens holds n rows of 576 bytes (448 e4m3fn values in 7 groups of 64, then 64 rotated
bfloat16 values), then n records of 8 bytes (each group's scale as its exponent plus 127, and one
unused byte), then padding to a multiple of 576.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels.reference.precision import to_fp8, widen
from jaxkernels.reference.rope.rope import norm_rope

WIDTH, ROTARY, GROUP = 512, 64, 64
QUANTIZED = WIDTH - ROTARY
GROUPS = QUANTIZED // GROUP
ROW_BYTES, SCALE_BYTES = QUANTIZED + 2 * ROTARY, 8


def page_bytes(page_size: int) -> int:
    return -(-page_size * (ROW_BYTES + SCALE_BYTES) // ROW_BYTES) * ROW_BYTES


def page_size(page_bytes: int) -> int:
    return page_bytes // (ROW_BYTES + SCALE_BYTES)


def _bytes_of(cache: jax.Array, slots: jax.Array) -> Any:
    """Indexes the row of each slot, followed by its scales."""
    size = page_size(cache.shape[1])
    page, offset = jnp.divmod(slots[..., None], size)
    row, scales = (
        lax.broadcasted_iota(np.int32, (*slots.shape, n), slots.ndim) for n in (ROW_BYTES, GROUPS)
    )
    places = [ROW_BYTES * offset + row, ROW_BYTES * size + SCALE_BYTES * offset + scales]
    return cache.at[page, jnp.concatenate(places, axis=-1)]


def _decode_scale(code: jax.Array) -> jax.Array:
    power = lax.bitcast_convert_type(code.astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(code == 255, jnp.nan, power)


def k_norm_rope_store(cache: jax.Array, kv: jax.Array, slots: jax.Array, **norm: Any) -> jax.Array:
    y = norm_rope(widen(kv)[..., None, :], **norm)[..., 0, :].astype(jnp.float32)
    groups = y[..., :QUANTIZED].reshape(*slots.shape, GROUPS, GROUP)
    amax = jnp.fmax(jnp.abs(groups), 1e-4).max(axis=-1)
    # 448 is 1.75 · 2⁸, so the exponent goes up by one when the mantissa is above 1.75.
    code = (((lax.bitcast_convert_type(amax, jnp.uint32) + 0x1FFFFF) >> 23) - 8).astype(jnp.uint8)
    quantized = to_fp8(groups * _decode_scale(254 - code)[..., None], jnp.float8_e4m3fn)
    parts = [
        quantized.reshape(*slots.shape, QUANTIZED),
        y[..., QUANTIZED:].astype(jnp.bfloat16),
        code,
    ]
    record = jnp.concatenate([part.view(jnp.uint8) for part in parts], axis=-1)
    return _bytes_of(cache, slots).set(record, mode="drop", wrap_negative_indices=False)


def read_cache(cache: jax.Array, slots: jax.Array, dtype: Any) -> jax.Array:
    if cache.size == 0:
        return jnp.full((*slots.shape, WIDTH), jnp.nan, dtype)
    # Bytes of all ones are NaN in each of the three formats.
    record = _bytes_of(cache, slots).get(mode="fill", fill_value=255, wrap_negative_indices=False)
    quantized, rotated, code = jnp.split(record, [QUANTIZED, ROW_BYTES], axis=-1)
    scale = jnp.repeat(_decode_scale(code), GROUP, axis=-1)
    values = widen(quantized.view(jnp.float8_e4m3fn)) * scale
    return jnp.concatenate([values, widen(rotated.view(jnp.bfloat16))], axis=-1).astype(dtype)
