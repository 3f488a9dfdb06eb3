"""FP8 checkpoints, in which a weight has a second tensor with a scale for each of its blocks."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

# The first multiplies too, despite its name.
_SCALES = ("_scale_inv", "_scale")
# For kernels that round activations to FP8, which ours do not.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale")

Block = tuple[int, int] | None


def read_block(settings: Settings) -> Block:
    """The rows and columns that share a scale, if the settings say."""
    stated = settings.values.get("quantization_config")
    if not isinstance(stated, dict) or stated.get("quant_method") != "fp8":
        return None  # Any other method stays unread, and so is refused.
    section = settings.section("quantization_config")
    section.only("fmt", "e4m3")
    block = section.get("weight_block_size", list, None)
    if block is None:
        return None
    if len(block) != 2 or not all(type(n) is int and n > 0 for n in block) or block[1] % 32:
        raise ValueError(
            f"{section.name('weight_block_size')} must be rows and a multiple of 32 columns, "
            f"got {block!r:.60}"
        )
    return block[0], block[1]


def join_scales(tensors: dict[str, Tensor], block: Block, origin: object) -> None:
    """Makes one quantised tensor of each FP8 weight and its scales."""
    for name, weight in list(tensors.items()):
        if weight.dtype != jnp.float8_e4m3fn:
            continue
        scales = next((tensors.pop(name + s) for s in _SCALES if name + s in tensors), None)
        if scales is None or len(weight.shape) < 2:
            raise ValueError(f"{origin}: tensor {weight.name} is FP8, but has no weight_scale_inv")
        for suffix in _ACTIVATION_SCALES:
            tensors.pop(name.removesuffix(".weight") + suffix, None)
        *experts, rows, columns = weight.shape
        by_row = np.prod(scales.shape) == np.prod(weight.shape[:-1])
        height, width = block or (1 if by_row else rows, columns)
        grid = (*experts, -(-rows // max(height, 1)), -(-columns // max(width, 1)))
        if (
            scales.dtype is None
            or (block and scales.shape != grid)
            or np.prod(scales.shape) != np.prod(grid)
        ):
            raise ValueError(
                f"{origin}: tensor {scales.name} must be floats of shape {grid}, got {scales.shape}"
            )
        read = functools.partial(_rows, weight, scales, grid, height)
        tensors[name] = Tensor(weight.name, weight.shape, read, qtype="FP8", scale_columns=width)


def _rows(weight: Tensor, scales: Tensor, grid: tuple[int, ...], height: int) -> np.ndarray:
    """Each row's codes and then its float32 scales, so that rows can be packed as ggml's are."""
    own = scales.read().astype(np.float32).reshape(grid)
    own = np.take(own, np.arange(weight.shape[-2]) // height, -2)
    return np.concatenate([weight.read().view(np.uint8), own.view(np.uint8)], -1)


def from_rows(rows: np.ndarray, like: Tensor) -> jk.QuantizedTensor:
    columns: Any = like.shape[-1]
    scales = np.ascontiguousarray(rows[..., columns:]).view(np.float32)
    codes = rows[..., :columns].view(jnp.float8_e4m3fn)
    return jk.QuantizedTensor.from_fp8(codes, scales, (1, like.scale_columns))
