"""Random quantised weights, with their values according to the `gguf` package."""

import ml_dtypes
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels.arrays.block_formats import FORMATS

every_qtype = pytest.mark.parametrize("qtype", jk.QuantizedTensor.QTYPES)

# Where ggml's blocks hold float16 scales, if not just at the start.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_blocks(rng, qtype, shape):
    """ggml's bytes, [out, row bytes]: random, but for scales of either sign and a sane size."""
    fmt = FORMATS[qtype]
    rows, count = shape[0], shape[1] // fmt.block_size
    blocks = rng.integers(0, 256, (rows, count, fmt.ggml_bytes), np.uint8)
    size = 2e-4 if fmt.block_size == 256 else 4e-3
    for offset in _HALVES.get(qtype, (0,)):
        scales = rng.uniform(0.5, 1.5, (rows, count, 1)) * rng.choice(
            [-size, size], (rows, count, 1)
        )
        blocks[..., offset : offset + 2] = scales.astype("<f2").view(np.uint8)
    if qtype == "MXFP4":
        blocks[..., 0] = rng.integers(119, 123, (rows, count))
    return blocks.reshape(rows, count * fmt.ggml_bytes)


def gguf_values(blocks, qtype):
    gguf = pytest.importorskip("gguf")
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[qtype])


def random_tensor(rng, qtype, shape):
    return jk.QuantizedTensor.from_ggml(random_blocks(rng, qtype, shape), qtype, shape)


def random_weight(rng, qtype, shape):
    """A `QuantizedTensor`, and its values in float64."""
    blocks = random_blocks(rng, qtype, shape)
    values = gguf_values(blocks, qtype).astype(np.float64)
    return jk.QuantizedTensor.from_ggml(blocks, qtype, shape), values


def random_fp8(rng, shape, block=(128, 128)):
    """An FP8 `QuantizedTensor`, and its values in float64."""
    codes = (rng.standard_normal(shape) * 60).astype(ml_dtypes.float8_e4m3fn)
    height, width = (size or whole for size, whole in zip(block or (0, 0), shape[-2:], strict=True))
    rows, columns = np.arange(shape[-2])[:, None] // height, np.arange(shape[-1]) // width
    scales = rng.uniform(1e-3, 4e-3, (*shape[:-2], rows.max() + 1, columns.max() + 1)).astype("f")
    values = codes.astype(np.float64) * scales[..., rows, columns]
    return jk.QuantizedTensor.from_fp8(codes, scales, block), values
