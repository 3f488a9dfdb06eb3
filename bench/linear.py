"""Dense and quantised products, for one token, a batch and a prompt."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench.harness import Row, Target, faster_than, normal, of_copy, on_h100, relative_error
from bench.timing import on_gpu

QTYPES = jk.QuantizedTensor.QTYPES
TUNED = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
# For a weight of 28,672 × 4,096: the microseconds allowed for so many tokens.
BYTE_TARGETS = {1: 44, 2: 46, 8: 46, 32: 48, 64: 52, 128: 65, 256: 105, 1024: 345}
NIBBLE_TARGETS = {1: 26, 2: 28, 8: 28, 32: 31, 64: 42, 128: 62, 256: 105, 1024: 345}
TARGETS = dict.fromkeys(("Q8_0", "FP8"), BYTE_TARGETS) | dict.fromkeys(
    ("Q4_K", "Q4_0", "MXFP4"), NIBBLE_TARGETS
)
# Minimums, in steps, that centre the weights as real ones are. With a large mean, the rounding of x
# adds up alike in every result, and a single token can fail the check.
CENTRING = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def weight_bytes(qtype: str, count: int) -> int:
    if qtype == "FP8":
        return count + count // 32  # Each row has its own copy of its blocks' scales.
    kind = gguf.GGMLQuantizationType["BF16" if qtype == "bfloat16" else qtype]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return count // block * size


def random_weight(qtype: str, rows: int, width: int) -> jk.QuantizedTensor:
    """Random bytes, but for the start of each header, which keeps the scales small."""
    if qtype == "FP8":
        values = (normal(rows, width) * 64).astype(jnp.float8_e4m3fn)
        return jk.QuantizedTensor.from_fp8(values, jnp.full((rows // 128, width // 128), 2**-12))
    planes = jax.eval_shape(
        partial(jk.QuantizedTensor.from_ggml, qtype=qtype, shape=(rows, width)),
        jax.ShapeDtypeStruct((rows, weight_bytes(qtype, width)), jnp.uint8),
    )
    weight = jax.tree.map(
        lambda plane: jax.random.bits(jax.random.key(plane.shape[-1]), plane.shape, jnp.uint8),
        planes,
    )
    header = (np.float16([1, CENTRING.get(qtype, 1)]) * 2**-12).view(np.uint8)
    start = np.uint8([120]) if qtype == "MXFP4" else header[: weight.scales.shape[-1]]
    return dataclasses.replace(weight, scales=weight.scales.at[..., : start.size].set(start))


def arguments(qtype: str, tokens: int, rows: int, width: int, copies: int) -> list[Any]:
    """x, the weights, and their values in bfloat16. Several copies keep them out of the caches."""
    dense = qtype == "bfloat16"
    weight = normal(rows, width) if dense else random_weight(qtype, rows, width)
    weights = [jax.tree.map(jnp.copy, weight) for _ in range(copies)]
    values = weights if dense else [jk.dequantize(w, jnp.bfloat16) for w in weights]
    return [normal(tokens, width), weights, values]


def ours(x: jax.Array, weights: list[Any], _: Any) -> list[jax.Array]:
    return [jk.linear(x, weight) for weight in weights]


def plain(x: jax.Array, _: Any, values: list[jax.Array]) -> list[jax.Array]:
    return [x @ matrix.T for matrix in values]


def first_error(results: list[jax.Array], x: jax.Array, _: Any, values: list[jax.Array]) -> Any:
    return relative_error(results[0], x @ values[0].T)


def row(
    qtype: str, tokens: int, rows: int, width: int, target: Target | None = None, copies: int = 1
) -> Row:
    make = partial(arguments, qtype, tokens, rows, width, copies)
    weights = copies * weight_bytes(qtype, rows * width)
    name = f"linear {tokens}×{width}→{rows} {qtype}" + (f", {copies} weights" * (copies > 1))
    size = weights + copies * 2 * tokens * (width + rows)
    return Row(name, make, ours, {"XLA bfloat16": plain}, target, bytes=size)


def chain(qtype: str, tokens: int, narrow: int, wide: int, pairs: int) -> Row:
    """Small products in turn, as in a model, where each launch or fork counts."""

    def make() -> list[Any]:
        values = [normal(*shape) / shape[1] ** 0.5 for shape in ((wide, narrow), (narrow, wide))]
        pair = values if qtype == "bfloat16" else [jk.quantize(v, qtype) for v in values]
        return [normal(tokens, narrow), jax.tree.map(jnp.copy, pair * pairs)]

    def run(x: jax.Array, weights: list[Any]) -> list[jax.Array]:
        return list(itertools.accumulate(weights, jk.linear, initial=x))[-2:]

    def error(last_two: list[jax.Array], _: Any, weights: list[Any]) -> jax.Array:
        x, y = last_two
        return relative_error(y, jk.linear(x, weights[-1], implementation="reference"))

    name = f"linear {tokens}×{narrow}⇄{wide} {qtype}, chain of {2 * pairs}"
    return Row(name, make, run, error=error)


def fused(qtype: str, tokens: int, rows: int, width: int) -> Row:
    """The first half of a feed-forward block."""

    def make() -> list[Any]:
        return [*arguments(qtype, tokens, rows, width, 1), normal(width)]

    def together(x: jax.Array, weights: list[Any], _: Any, norm: jax.Array) -> jax.Array:
        return jk.linear(x, weights[0], norm=norm, activation="swiglu")

    def apart(x: jax.Array, weights: list[Any], _: Any, norm: jax.Array) -> jax.Array:
        return jk.swiglu(jk.linear(jk.rms_norm(x, norm), weights[0]))

    base = row(qtype, tokens, rows, width)
    name = f"{base.name} with norm and SwiGLU"
    return Row(name, make, together, {"three ops of ours": apart}, bytes=base.bytes, tolerance=3e-2)


def gpu_rows() -> Iterator[Row]:
    yield row("bfloat16", 1, 28672, 4096)
    for qtype in (*QTYPES, "FP8"):
        limits = TARGETS.get(qtype, {})
        for tokens in (*(limits or (1, 16, 128, 256, 1024)), 4096):
            near_dense = faster_than("XLA bfloat16", 1 / 1.15)
            target = on_h100(limits[tokens]) if tokens in limits else near_dense
            yield row(qtype, tokens, 28672, 4096, target)
    yield fused("bfloat16", 1, 6144, 1024)
    yield fused("bfloat16", 32, 6144, 1024)
    yield fused("bfloat16", 16, 24576, 4096)
    yield fused("Q4_K", 1, 24576, 4096)
    yield chain("Q4_0", 1, 4096, 4096, 8)
    yield fused("Q4_K", 16, 24576, 4096)


def cpu_rows() -> Iterator[Row]:
    for qtype in ("bfloat16", *QTYPES):
        target = of_copy(0.75) if qtype in ("bfloat16", "Q8_0") else None
        yield dataclasses.replace(
            row(qtype, 1, 4096, 4096, target, copies=12), peers={}, error=first_error
        )
    for qtype in ("bfloat16", *TUNED):
        yield row(qtype, 256, 4096, 1024)
    for qtype in ("bfloat16", "Q8_0", "Q4_0"):  # As many weights as SmolLM2-135M's layers hold.
        yield chain(qtype, 1, 576, 1536, 60)
        yield chain(qtype, 256, 576, 1536, 60)


def rows() -> Iterator[Row]:
    return gpu_rows() if on_gpu() else cpu_rows()
