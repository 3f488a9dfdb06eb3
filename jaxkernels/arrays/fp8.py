"""FP8 weights as planes.

  codes   [rows, runs, 32]: the float8_e4m3fn values, with zeros to fill a row's last run
  scales  [rows, groups, 4]: a float32 for each group of 1, 2 or 4 runs

Each row has its own copy of its blocks' scales, so that rows can be sliced, joined and split over
devices like those of any other type.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._core import Checker
from jaxkernels.arrays.block_formats import RUN, Planes

_GROUP_RUNS = (1, 2, 4)


def plane_shapes(leading: tuple[int, ...], scales: tuple[int, ...]) -> list[Any]:
    """The planes' shapes for codes of `[*leading, 32]`, with the groups of `scales` if they fit."""
    fits = leading and len(scales) > 1 and leading[-1] in (scales[-2] * n for n in _GROUP_RUNS)
    return [(*leading, RUN), None, (*leading[:-1], scales[-2], 4) if fits else (*leading, 4)]


def to_planes(weight: Any, scales: Any, block: Any) -> tuple[Planes, int]:
    """The checked arguments of `QuantizedTensor.from_fp8`, as planes and their padding."""
    check = Checker("QuantizedTensor.from_fp8")
    weight, scales = check.array("weight", weight), check.floats("scales", scales)
    if weight.dtype != jnp.float8_e4m3fn:
        check.fail("weight", "be float8_e4m3fn", weight.dtype, TypeError)
    check.that(weight.ndim in (2, 3), "weight", "be [out, in] or [E, out, in]", weight.shape)
    *experts, rows, columns = weight.shape
    sizes = (None, None) if block is None else check.pair("block", block, "(rows, columns)")
    height, width = (
        max(whole, 1) if size is None else check.integer("block", size)
        for size, whole in zip(sizes, (rows, columns), strict=True)
    )
    check.that(width >= columns or width % RUN == 0, "block", "be a multiple of 32 wide", block)
    grid = (*experts, -(-rows // height), -(-columns // width))
    # Checkpoints leave out axes of size 1, or add them.
    if [n for n in scales.shape if n != 1] != [n for n in grid if n != 1]:
        check.fail("scales", f"have shape {grid} for blocks of {block}", scales.shape)
    padding = -columns % RUN
    width = columns + padding if width >= columns else width
    planes = _arranged(weight, scales.reshape(grid), min(height, rows), width, padding)
    # JAX may read host memory later, and the caller may unmap or reuse it.
    return jax.block_until_ready(planes), padding


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _arranged(
    weight: jax.Array, scales: jax.Array, height: int, width: int, padding: int
) -> Planes:
    *rows, columns = weight.shape
    runs = (columns + padding) // RUN
    codes = lax.bitcast_convert_type(weight, jnp.uint8)
    codes = jnp.pad(codes, [*[(0, 0)] * len(rows), (0, padding)]).reshape(*rows, runs, RUN)
    group = math.gcd(_GROUP_RUNS[-1], runs, width // RUN)
    scales = jnp.repeat(scales.astype(jnp.float32), height, -2)[..., : rows[-1], :]
    scales = jnp.repeat(scales, width // RUN // group, -1)[..., : runs // group]
    return Planes(codes, None, lax.bitcast_convert_type(scales, jnp.uint8))
