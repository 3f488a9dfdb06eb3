"""The product of activations with a dense or quantised weight."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.ops.linear import weights
from jaxkernels.ops.linear.dequantize import dequantize_slab
from jaxkernels.ops.linear.weights import Weight, as_dense, weight_axes, weight_shape
from jaxkernels.ops.rms_norm import rms_norm
from jaxkernels.ops.swiglu import swiglu
from jaxkernels.reference import rms_norm as norm_reference
from jaxkernels.reference import swiglu as swiglu_reference
from jaxkernels.reference.linear import linear as reference
from jaxkernels.reference.precision import round_to, widen

# On a GPU, more tokens than this go faster through XLA's GEMM, a dequantised slab at a time.
_MAX_GPU_TOKENS = 128
_MAX_MATVEC_WIDTH = 2**15  # of quantised weights, on a GPU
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
    elif qtype and (tokens > 1 or width > _MAX_MATVEC_WIDTH):
        size = _round_up(tokens, 32) * _round_up(width, 128) * 2
    else:
        return {}
    return {"scratch": jax.ShapeDtypeStruct((size + 64,), jnp.uint8)}


def _lower(backend: str, **arguments: Any) -> jax.Array:
    x, shape = arguments["x"], weight_shape(**arguments)
    if x.size == 0 or 0 in shape:
        return _reference(**arguments)
    # For one token, XLA may convert a whole dense weight to the result's type.
    if backend == "cpu" or (
        _tokens(x) <= _MAX_GPU_TOKENS
        if arguments["qtype"]
        else _tokens(x) == 1 and not shape[1] % 8
    ):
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
_WEIGHT_OPERANDS = tuple(weight_axes("N", "K"))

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
    read_early=_WEIGHT_OPERANDS,
)


def _has_fused_kernel(x: Shaped, weight: Any, **planes: Any) -> bool:
    """Where this is false, a GPU's GEMM is faster."""
    tokens, (rows, width) = _tokens(x), weight_shape(weight, **planes)
    if jax.export.is_symbolic_dim(tokens) or not (tokens and rows and width) or width % 8:
        return False
    if weight is None or not x.dtype == weight.dtype == jnp.bfloat16 or width % 64:
        return tokens == 1 and (weight is not None or width <= _MAX_MATVEC_WIDTH)
    return tokens <= (32 if rows * width <= 2**24 else 16)


def _splits_input(x: jax.Array, weight: dict[str, Any]) -> bool:
    return weights.may_be_split(x, -1) or weights.weight_may_be_split(1, **weight)


def fuses(x: jax.Array, weight: Weight) -> bool:
    """Whether, for the tokens and type of `x`, a norm, activation and residual share one kernel."""
    arguments = weights.weight_arguments(Checker("linear"), weight)
    split = _splits_input(x, arguments) or weights.weight_may_be_split(0, **arguments)
    return not split and _has_fused_kernel(x, **arguments)


def _fused_shapes(x: Shaped, gated: bool, dtype: str, **weight: Any) -> Any:
    outputs = weight_shape(**weight)[0] // (2 if gated else 1)
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], outputs), dtype)}


def _fused_reference(
    x: jax.Array, norm: Any, eps: float, gated: bool, residual: Any, dtype: str, **product: Any
) -> jax.Array:
    if norm is not None:
        x = norm_reference.rms_norm(x, norm, eps, 0.0)
    y = _reference(x=x, dtype="float32", **product)
    if gated:
        return swiglu_reference.swiglu(round_to(y, dtype), None, "first", y.shape[-1] // 2)
    return (y if residual is None else y + widen(residual)).astype(dtype)


def _fused_scratch(backend: str, x: Shaped, norm: Any, gated: bool, **rest: Any) -> Any:
    if backend != "cpu":
        return {}
    halves = _shapes(x, **rest)["y"] if gated else None
    normed = None if norm is None else x
    return {**_scratch(backend, x, **rest), "normed": normed, "halves": halves}


def _fused_lower(
    backend: str, x: jax.Array, norm: Any, eps: float, gated: bool, residual: Any, **product: Any
) -> jax.Array:
    fused = _has_fused_kernel(x, **product)
    if norm is not None and not (fused and (_tokens(x) == 1 or norm.dtype == x.dtype)):
        x, norm = rms_norm(x, norm, eps=eps, implementation="native"), None
    if fused:
        return _LINEAR_FUSED.call_kernel(
            backend, x=x, norm=norm, eps=eps, gated=gated, residual=residual, **product
        )
    y = _lower(backend, x=x, **product)  # `vmap` has added tokens.
    y = swiglu(y, implementation="native") if gated else y
    return y if residual is None else y + residual


# For a few tokens on one device, where a launch costs as much as the work around the product.
_LINEAR_FUSED = Op(
    "linear_fused",
    operands={"x": "... _", **weight_axes("_", "_"), "bias": "_", "norm": "_", "residual": "... _"},
    results={"y": "... _"},
    shapes=_fused_shapes,
    reference=_fused_reference,
    scratch=_fused_scratch,
    lower=_fused_lower,
    read_early=_WEIGHT_OPERANDS,
)


@public(traced=("norm", "residual"))
def linear(
    x: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    activation: Literal["swiglu"] | None = None,
    shards: int = 1,
    residual: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`x[..., in] @ weight[out, in].T + bias`, for a dense array or a `QuantizedTensor`.

    For the few tokens of a decode step, the norm, activation and residual share its kernel.

    Args:
      out_dtype: the result's type, by default that of `x`. Logits can stay float32 this way.
      norm: `[in]`. The product takes `rms_norm(x, norm, eps=eps)` in place of `x`.
      activation: "swiglu" gives `swiglu(linear(...), shards=shards)`.
      residual: of the result's shape and type, and added to it last.
    """
    check = Checker("linear")
    x = check.floats("x", x, min_rank=1)
    arguments = weights.weight_arguments(check, weight)
    rows, width = weight_shape(**arguments)
    expected = f"have a last axis of {width}, for a weight of shape {(rows, width)}"
    check.that(x.shape[-1] == width, "x", expected, f"shape {x.shape}")
    arguments.update(bias=check.weight("bias", bias, rows), width=width)
    dtype = check.float_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype).name
    norm, eps = check.weight("norm", norm, width), check.number("eps", eps, minimum=0)
    check.choice("activation", activation, (None, "swiglu"))
    gated = activation is not None
    halves = 2 * check.integer("shards", shards)
    if gated:
        expected = f"have rows divisible by 2·shards = {halves}"
        check.that(rows % halves == 0, "weight", expected, f"shape {(rows, width)}")
    else:
        check.that(shards == 1, "shards", "be 1 without an activation", shards)
    if residual is not None:
        residual = check.floats("residual", residual, dtype=jnp.dtype(dtype))
        check.shape("residual", residual, (*x.shape[:-1], rows // 2 if gated else rows))

    others = [a for a in (arguments["bias"], norm, residual) if a is not None]
    double = "float64" in (dtype, x.dtype.name)
    wanted = gated or norm is not None or residual is not None
    whole = shards == 1 and not any(weights.may_be_split(a, -1) for a in others)
    if wanted and whole and not double and fuses(x, weight):
        added, residual = (None, residual) if gated else (residual, None)
        fusion = {"norm": norm, "eps": eps, "gated": gated, "residual": added}
        y = _LINEAR_FUSED(x=x, **arguments, **fusion, dtype=dtype, implementation=implementation)
    else:
        # Partial sums cross devices unrounded, and kernels write no float64.
        summed = "float32" if _splits_input(x, arguments) or dtype == "float64" else dtype
        summed = "float64" if x.dtype == jnp.float64 else summed
        x = x if norm is None else rms_norm(x, norm, eps=eps, implementation=implementation)
        y = _LINEAR(x=x, **arguments, dtype=summed, implementation=implementation).astype(dtype)
        y = swiglu(y, shards=shards, implementation=implementation) if gated else y
    return y if residual is None else y + residual
