"""The product of activations with a dense or quantised weight."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.ops import weights
from jaxkernels.ops.dequantize import dequantize_slab
from jaxkernels.ops.swiglu import swiglu
from jaxkernels.ops.weights import Weight, as_dense, weight_axes, weight_shape
from jaxkernels.reference import linear as reference
from jaxkernels.reference import swiglu as swiglu_reference
from jaxkernels.reference.precision import round_to, widen

# On a GPU, more tokens than this go faster through XLA's GEMM, a dequantised slab at a time.
_MAX_GPU_TOKENS = 128
_MIN_SLAB_VALUES, _MAX_SLAB_VALUES = 2**24, 2**27


def _tokens(x: Shaped) -> int:
    return math.prod(x.shape[:-1])


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _slabs(backend: str, tokens: int, rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows to dequantise at once. On a GPU, joining the slabs' products costs a pass over
    the result, so more tokens get larger slabs."""
    values = _MIN_SLAB_VALUES if backend == "cpu" else max(_MIN_SLAB_VALUES, tokens * 2**15)
    count = -(-rows * width // min(values, _MAX_SLAB_VALUES))
    step = _round_up(-(-rows // count), 128)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _product_dtype(x: Shaped) -> Any:
    """What the reference and the backward pass dequantise to."""
    return x.dtype if x.dtype in (jnp.bfloat16, jnp.float64) else jnp.float32


def _shapes(x: Shaped, dtype: str, **weight: Any) -> Any:
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], weight_shape(**weight)[0]), dtype)}


def _bias_share(x: Shaped, width: int) -> float:
    """`width` is the whole input's; x may be one device's part of it."""
    return x.shape[-1] / width if width else 1.0


def _reference(
    x: jax.Array, bias: jax.Array | None, width: int, dtype: str, **weight: Any
) -> jax.Array:
    matrix = as_dense(_product_dtype(x), **weight)
    return reference.linear(x, matrix, bias, _bias_share(x, width), dtype)


def _scratch(backend: str, x: Shaped, qtype: str | None, **_: Any) -> Any:
    """Room for x as the kernel reads it, in whole tiles: float32, int8 with scales, or bfloat16."""
    tokens, width = _tokens(x), x.shape[-1]
    if backend == "cpu":
        size = (tokens + 11) * _round_up(width, 32) // 2 * (8 if qtype is None else 3)
    elif tokens > 1:
        size = _round_up(tokens, 32) * _round_up(width, 128) * 2
    else:
        return {}
    return {"scratch": jax.ShapeDtypeStruct((size + 64,), jnp.uint8)}


def _lower(backend: str, **arguments: Any) -> jax.Array:
    x, shape = arguments["x"], weight_shape(**arguments)
    if x.size == 0 or 0 in shape:
        return _reference(**arguments)
    # On a GPU, XLA multiplies dense weights at least as fast as our kernel, even for one token.
    if backend == "cpu" or (arguments["qtype"] and _tokens(x) <= _MAX_GPU_TOKENS):
        return _LINEAR.call_kernel(backend, **arguments)
    return _through_gemm(backend, **arguments)


def _through_gemm(
    backend: str, x: jax.Array, bias: jax.Array | None, width: int, dtype: str, **weight: Any
) -> jax.Array:
    product_dtype = dtype if bias is None else "float32"
    if weight["qtype"] is None:
        y = reference.matmul(x, weight["weight"], (-1, -1), product_dtype)
    else:
        narrow = x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x
        pieces = [narrow]
        for rows in _slabs(backend, _tokens(x), *weight_shape(**weight)):
            slab = dequantize_slab(backend, rows, narrow.dtype, pieces[-1], **weight)
            pieces.append(reference.matmul(narrow, slab, (-1, -1), product_dtype))
        y = jnp.concatenate(pieces[1:], axis=-1)
    return reference.add_bias(y, bias, _bias_share(x, width), dtype)


def _backward_shapes(wrt: tuple[str, ...], **arguments: Any) -> Any:
    return {f"{name}_grad": arguments[name] for name in wrt}


def _gradients(
    backend: str | None, y_grad: jax.Array, x: jax.Array, wrt: tuple[str, ...], **rest: Any
) -> tuple[jax.Array | None, ...]:
    """With no back end, this is the reference. There is no kernel: XLA's GEMM does the work."""
    rest.pop("dtype")
    tokens = tuple(range(x.ndim - 1))
    # A float32 result of bfloat16 activations need not make the backward products float32.
    narrow = y_grad.astype(x.dtype) if x.dtype == jnp.bfloat16 else y_grad

    def product(a: jax.Array, b: jax.Array, axes: Any, like: jax.Array) -> jax.Array:
        direct = like.dtype.name if backend not in (None, "cpu") else None
        return reference.matmul(a, b, axes, direct).astype(like.dtype)

    def x_grad() -> jax.Array:
        if backend is None or rest["qtype"] is None or 0 in (x.size, y_grad.size):
            return product(narrow, as_dense(_product_dtype(x), **rest), (-1, 0), x)
        dtype = jnp.float32 if backend == "cpu" else _product_dtype(x)
        total = None
        for start, stop in _slabs(backend, _tokens(x), *weight_shape(**rest)):
            after = narrow if total is None else total
            slab = dequantize_slab(backend, (start, stop), dtype, after, **rest)
            piece = reference.matmul(narrow[..., start:stop], slab, (-1, 0))
            total = piece if total is None else total + piece
        return jnp.asarray(total, x.dtype)

    return (
        x_grad() if "x" in wrt else None,
        product(narrow, x, (tokens, tokens), rest["weight"]) if "weight" in wrt else None,
        widen(y_grad).sum(tokens).astype(rest["bias"].dtype) if "bias" in wrt else None,
    )


_OPERANDS = {"x": "... K", **weight_axes("N", "K"), "bias": "N"}

_BACKWARD = Op(
    "linear_backward",
    operands={"y_grad": "... N", **_OPERANDS},
    results={"x_grad": "... K | N", "weight_grad": "N K | ...", "bias_grad": "N | ..."},
    shapes=_backward_shapes,
    reference=lambda **arguments: _gradients(None, **arguments),
    lower=_gradients,
)

_LINEAR = Op(
    "linear",
    operands=_OPERANDS,
    results={"y": "... N | K"},
    shapes=_shapes,
    reference=_reference,
    backward=Backward(_BACKWARD, {name: f"{name}_grad" for name in ("x", "weight", "bias")}),
    scratch=_scratch,
    lower=_lower,
)


def _gated_shapes(x: Shaped, dtype: str, **weight: Any) -> Any:
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], weight_shape(**weight)[0] // 2), dtype)}


def _gated_reference(**arguments: Any) -> jax.Array:
    y = round_to(_reference(**arguments), arguments["dtype"])
    return swiglu_reference.swiglu(y, None, "first", y.shape[-1] // 2)


def _gated_lower(backend: str, **arguments: Any) -> jax.Array:
    if backend != "cpu" and _tokens(arguments["x"]) == 1 and arguments["width"] % 8 == 0:
        return _LINEAR_SWIGLU.call_kernel(backend, **arguments)
    return swiglu(_lower(backend, **arguments), implementation="native")


# For one token on one device, where a launch costs as much as the activation.
_LINEAR_SWIGLU = Op(
    "linear_swiglu",
    operands={"x": "... _", **weight_axes("_", "_"), "bias": "_"},
    results={"y": "... _"},
    shapes=_gated_shapes,
    reference=_gated_reference,
    lower=_gated_lower,
)


@public()
def linear(
    x: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    activation: Literal["swiglu"] | None = None,
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """`x[..., in] @ weight[out, in].T + bias`, for a dense array or a `QuantizedTensor`.

    Args:
      out_dtype: the result's type, by default that of `x`. Logits can stay float32 this way.
      activation: "swiglu" gives `swiglu(linear(...), shards=shards)`, in one kernel where it can.
    """
    check = Checker("linear")
    x = check.floats("x", x, min_rank=1)
    arguments = weights.weight_arguments(check, weight)
    rows, width = weight_shape(**arguments)
    expected = f"have a last axis of {width}, for a weight of shape {(rows, width)}"
    check.that(x.shape[-1] == width, "x", expected, f"shape {x.shape}")
    arguments.update(x=x, bias=check.weight("bias", bias, rows), width=width)
    dtype = check.float_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype).name
    check.choice("activation", activation, (None, "swiglu"))
    halves = 2 * check.integer("shards", shards)
    if activation:
        expected = f"have rows divisible by 2·shards = {halves}"
        check.that(rows % halves == 0, "weight", expected, f"shape {(rows, width)}")
    else:
        check.that(shards == 1, "shards", "be 1 without an activation", shards)

    matrix = arguments["codes"] if arguments["qtype"] else arguments["weight"]
    splits_input = weights.may_be_split(x, -1) or weights.may_be_split(matrix, 1)
    splits_rows = weights.may_be_split(matrix, 0) or (
        bias is not None and weights.may_be_split(arguments["bias"], 0)
    )
    # Partial sums cross devices unrounded, and kernels write no float64.
    summed = "float32" if splits_input or dtype == "float64" else dtype
    summed = "float64" if x.dtype == jnp.float64 else summed
    whole = summed == dtype and not (splits_input or splits_rows)
    if activation and whole and shards == _tokens(x) == 1 and rows and width:
        return _LINEAR_SWIGLU(**arguments, dtype=dtype, implementation=implementation)
    y = _LINEAR(**arguments, dtype=summed, implementation=implementation).astype(dtype)
    return swiglu(y, shards=shards, implementation=implementation) if activation else y
