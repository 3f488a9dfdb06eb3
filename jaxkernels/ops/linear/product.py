"""The bare product with a dense or quantised weight: its choice of kernel, and its gradients."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import CONSTANTS, Backward, Op, Shaped, gpus
from jaxkernels._core.exactness import whole_if_exact
from jaxkernels.ops.linear.dequantize import dequantize_slab
from jaxkernels.ops.linear.weights import as_dense, product_axes, weight_shape
from jaxkernels.reference.linear import linear as reference
from jaxkernels.reference.precision import widen

# On a GPU, more tokens than this go faster through XLA's GEMM, a dequantised slab at a time.
_MAX_PORTABLE_TOKENS, _MAX_HOPPER_TOKENS = 128, 2048
_MAX_PLAIN_TOKENS = 16  # the same for a dense weight, if nothing else shares the kernel
_MAX_GPU_INT8_WIDTH = 2**15  # so that a token fits in the shared memory of any GPU
_MIN_SLAB_VALUES, _MAX_SLAB_VALUES = 2**24, 2**27


def tokens_of(x: Shaped) -> int:
    return math.prod(x.shape[:-1])


def has_fast_gemm() -> bool:
    """Whether our GPU products of many tokens keep up with XLA's."""
    return gpus.may_be_hopper() and not gpus.is_portable()


def quantized_tokens() -> int:
    """The most tokens that a GPU multiplies by a quantised weight where it lies."""
    return _MAX_HOPPER_TOKENS if has_fast_gemm() else _MAX_PORTABLE_TOKENS


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _slabs(backend: str, tokens: int, rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows to dequantise at once. On a GPU, joining the slabs' products costs a pass over
    the result, so more tokens get larger slabs."""
    grows = backend != "cpu" and not jax.export.is_symbolic_dim(tokens)
    values = max(_MIN_SLAB_VALUES, tokens * 2**15) if grows else _MIN_SLAB_VALUES
    count = -(-rows * width // min(values, _MAX_SLAB_VALUES))
    step = _round_up(-(-rows // count), 128)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def product_dtype(x: Shaped) -> Any:
    """What the reference and the backward pass dequantise to."""
    return x.dtype if x.dtype in (jnp.bfloat16, jnp.float64) else jnp.float32


def shapes(x: Shaped, dtype: str, **weight: Any) -> Any:
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], weight_shape(**weight)[0]), dtype)}


def _bias_share(x: Shaped, width: int) -> float:
    """`width` is the whole input's; x may be one device's part of it."""
    return x.shape[-1] / width if width else 1.0


def plain_reference(
    x: jax.Array, bias: jax.Array | None, width: int, dtype: str, **weight: Any
) -> jax.Array:
    matrix = as_dense(product_dtype(x), **weight)
    matrix = matrix.T if weight["transposed"] else matrix
    return reference.linear(x, matrix, bias, _bias_share(x, width), dtype)


def rounds_to_int8(
    backend: str, x: Shaped, int8: bool | None, exact: bool | None = None, **_: Any
) -> bool | None:
    """`int8` says whether the caller allows it, and is None for a dense weight."""
    if not int8 or backend == "cpu":
        return int8
    return not exact and tokens_of(x) == 1 and x.shape[-1] <= _MAX_GPU_INT8_WIDTH


def scratch(backend: str, x: Shaped, int8: bool | None, **_: Any) -> Any:
    """The CPU's room for x as the kernel reads it, in whole tiles: float32, or int8 with scales."""
    if backend != "cpu":
        return {}
    run = CONSTANTS["linear_run"]
    runs = (tokens_of(x) + CONSTANTS["linear_cpu_tile_tokens"] - 1) * -(-x.shape[-1] // run)
    size = runs * (CONSTANTS["linear_cpu_int8_run_bytes"] if int8 else 4 * run)
    size += CONSTANTS["linear_scratch_alignment"]
    return {"scratch": jax.ShapeDtypeStruct((size,), jnp.uint8)}


def for_kernel(backend: str, x: jax.Array, **arguments: Any) -> dict[str, Any]:
    """What a kernel takes otherwise. A GPU multiplies a quantised weight by int8 or by bfloat16."""
    int8, dense = rounds_to_int8(backend, x, **arguments), arguments["weight"]
    if backend != "cpu" and dense is None and not int8:
        x = x.astype(jnp.bfloat16)
    if backend != "cpu" and dense is not None and arguments.get("exact"):
        dense = narrowed(dense, x)
    return {"x": x, "weight": dense, "int8": int8}


def dense_tokens(x: Shaped, weight: Shaped) -> int:
    """The most tokens for which a GPU has a kernel that is worth running on this dense weight."""
    rows, width = weight.shape
    if (
        not x.dtype == weight.dtype == jnp.bfloat16
        or width % CONSTANTS["linear_gpu_matmul_columns"]
    ):
        return 0 if width % CONSTANTS["linear_gpu_matvec_columns"] else 1
    if rows * width <= 2**23:  # Each 32 tokens read the weight again, from the cache.
        return CONSTANTS["linear_gpu_matmul_tokens"]
    return 32 if rows * width <= 2**24 else 16


def _suits_gpu_kernel(x: Shaped, dense: Shaped | None) -> bool:
    """For one token, XLA may convert a whole dense weight to the result's type. For a few, its GEMM
    would end a fused call."""
    most = quantized_tokens() if dense is None else min(dense_tokens(x, dense), _MAX_PLAIN_TOKENS)
    return not jax.export.is_symbolic_dim(tokens_of(x)) and tokens_of(x) <= most


def lower(backend: str, **arguments: Any) -> jax.Array:
    x, dense = arguments["x"], arguments["weight"]
    if x.size == 0 or 0 in weight_shape(**arguments):
        return plain_reference(**arguments)
    suits_gpu = _suits_gpu_kernel(x, dense) and not arguments["transposed"]
    if backend == "cpu" or suits_gpu or arguments.get("exact"):
        return LINEAR.call_kernel(backend, **arguments | for_kernel(backend, **arguments))
    return _through_gemm(backend, **arguments)


def narrowed(weight: jax.Array, x: Shaped) -> jax.Array:
    """A float32 weight would keep a GPU's GEMM of bfloat16 activations off the matrix units."""
    return (
        weight.astype(x.dtype) if (x.dtype, weight.dtype) == (jnp.bfloat16, "float32") else weight
    )


def _through_gemm(
    backend: str, x: jax.Array, bias: jax.Array | None, width: int, dtype: str, **weight: Any
) -> jax.Array:
    summed = dtype if bias is None else "float32"
    if weight["qtype"] is None:
        matrix = narrowed(weight["weight"], x) if dtype == "bfloat16" else weight["weight"]
        y = reference.matmul(x, matrix, (-1, 0 if weight["transposed"] else 1), summed)
    else:
        narrow = x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x
        pieces = [narrow]
        for rows in _slabs(backend, tokens_of(x), *weight_shape(**weight)):
            slab = dequantize_slab(backend, rows, narrow.dtype, pieces[-1], **weight)
            pieces.append(reference.matmul(narrow, slab, (-1, -1), summed))
        y = jnp.concatenate(pieces[1:], axis=-1)
    return reference.add_bias(y, bias, _bias_share(x, width), dtype)


def _backward_shapes(wrt: tuple[str, ...], **arguments: Any) -> Any:
    return {f"{name}_grad": arguments[name] for name in wrt}


def x_gradient(backend: str | None, y_grad: jax.Array, x: Shaped, dtype: Any, **weight: Any) -> Any:
    """`y_grad @ weight`, in `dtype`. With no back end, this is the reference."""
    if backend is None or weight["qtype"] is None or 0 in (math.prod(x.shape), y_grad.size):
        matrix = as_dense(product_dtype(x), **weight)
        matrix = matrix if backend in (None, "cpu") else narrowed(matrix, x)
        return _gemm(backend, y_grad, matrix, (-1, 1 if weight["transposed"] else 0), dtype)
    slab_dtype = jnp.float32 if backend == "cpu" else product_dtype(x)
    total = None
    for start, stop in _slabs(backend, tokens_of(x), *weight_shape(**weight)):
        after = y_grad if total is None else total
        slab = dequantize_slab(backend, (start, stop), slab_dtype, after, **weight)
        piece = reference.matmul(y_grad[..., start:stop], slab, (-1, 0))
        total = piece if total is None else total + piece
    return jnp.asarray(total, dtype)


def weight_gradient(
    backend: str | None, y_grad: jax.Array, x: jax.Array, dtype: Any, transposed: bool | None
) -> jax.Array:
    if backend == "cpu" and transposed:  # XLA would transpose `y_grad`.
        columns, weight = (
            x.reshape(tokens_of(x), x.shape[-1]).T,
            y_grad.reshape(tokens_of(x), y_grad.shape[-1]),
        )
        options: Any = dict.fromkeys(_OPERANDS) | {"qtype": None, "int8": None, "transposed": True}
        options.update(x=columns, weight=weight, width=tokens_of(x), dtype=jnp.dtype(dtype).name)
        return lower(backend, **options)
    tokens, factors = tuple(range(x.ndim - 1)), (x, y_grad) if transposed else (y_grad, x)
    return _gemm(backend, *factors, (tokens, tokens), dtype)


def _gemm(backend: str | None, a: jax.Array, b: jax.Array, axes: Any, dtype: Any) -> jax.Array:
    direct = jnp.dtype(dtype).name if backend not in (None, "cpu") else None
    return reference.matmul(a, b, axes, direct).astype(dtype)


def _gradients(
    backend: str | None, y_grad: jax.Array, x: jax.Array, wrt: tuple[str, ...], **rest: Any
) -> tuple[jax.Array | None, ...]:
    """There is no kernel: XLA's GEMM does the work."""
    rest.pop("dtype")
    # A float32 result of bfloat16 activations need not make the backward products float32.
    narrow = y_grad.astype(x.dtype) if x.dtype == jnp.bfloat16 else y_grad
    weight, bias, transposed = rest["weight"], rest["bias"], rest["transposed"]
    return (
        x_gradient(backend, narrow, x, x.dtype, **rest) if "x" in wrt else None,
        weight_gradient(backend, narrow, x, weight.dtype, transposed) if "weight" in wrt else None,
        widen(y_grad).sum(range(x.ndim - 1)).astype(bias.dtype) if "bias" in wrt else None,
    )


_OPERANDS = {"x": "... K", **product_axes("N", "K"), "bias": "N"}
WEIGHT_OPERANDS = tuple(product_axes("N", "K"))

_BACKWARD = Op(
    "linear_backward",
    operands={"y_grad": "... N", **_OPERANDS},
    results={
        "x_grad": "... K | N",
        "weight_grad": lambda **options: _OPERANDS["weight"](**options) + " | ...",
        "bias_grad": "N | ...",
    },
    shapes=_backward_shapes,
    reference=lambda **arguments: _gradients(None, **arguments),
    lower=_gradients,
)

LINEAR = Op(
    "linear",
    operands={name: whole_if_exact("K", axes) for name, axes in _OPERANDS.items()},
    results={"y": whole_if_exact("K", "... N | K")},
    shapes=shapes,
    reference=plain_reference,
    backward=Backward(_BACKWARD, {name: f"{name}_grad" for name in ("x", "weight", "bias")}),
    scratch=scratch,
    lower=lower,
    read_early=WEIGHT_OPERANDS,
)
