"""The product of activations with a dense or quantised weight."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import CONSTANTS, Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.ops.linear import weights
from jaxkernels.ops.linear.dequantize import dequantize_slab
from jaxkernels.ops.linear.int8 import DEFAULT as INT8_DEFAULT
from jaxkernels.ops.linear.weights import Weight, as_dense, weight_axes, weight_shape
from jaxkernels.ops.rms_norm import rms_norm
from jaxkernels.ops.swiglu import Activation, coefficients, gated
from jaxkernels.reference import rms_norm as norm_reference
from jaxkernels.reference import swiglu as swiglu_reference
from jaxkernels.reference.linear import linear as reference
from jaxkernels.reference.precision import round_to, widen

# On a GPU, more tokens than this go faster through XLA's GEMM, a dequantised slab at a time.
_MAX_GPU_TOKENS = 128
_MAX_PLAIN_TOKENS = 16  # the same for a dense weight, if nothing else shares the kernel
_MAX_GPU_INT8_WIDTH = 2**15  # so that a token fits in the shared memory of any GPU
_MIN_SLAB_VALUES, _MAX_SLAB_VALUES = 2**24, 2**27


def _tokens(x: Shaped) -> int:
    return math.prod(x.shape[:-1])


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


def _rounds_to_int8(backend: str, x: Shaped, int8: bool | None, **_: Any) -> bool | None:
    """`int8` says whether the caller allows it, and is None for a dense weight."""
    return int8 and (backend == "cpu" or (_tokens(x) == 1 and x.shape[-1] <= _MAX_GPU_INT8_WIDTH))


def _scratch(backend: str, x: Shaped, qtype: str | None, int8: bool | None, **_: Any) -> Any:
    """Room for x as the kernel reads it, in whole tiles: float32, int8 with scales, or bfloat16."""
    tokens, width = _tokens(x), x.shape[-1]
    if backend == "cpu":
        run = CONSTANTS["linear_run"]
        runs = (tokens + CONSTANTS["linear_cpu_tile_tokens"] - 1) * -(-width // run)
        size = runs * (CONSTANTS["linear_cpu_int8_run_bytes"] if int8 else 4 * run)
    elif qtype and not int8:
        tokens = _round_up(tokens, CONSTANTS["linear_gpu_tile_tokens"])
        size = 2 * tokens * _round_up(width, CONSTANTS["linear_gpu_tile_columns"])
    else:
        return {}
    size += CONSTANTS["linear_scratch_alignment"]
    return {"scratch": jax.ShapeDtypeStruct((size,), jnp.uint8)}


def _dense_tokens(x: Shaped, weight: Shaped) -> int:
    """The most tokens for which a GPU has a kernel that is worth running on this dense weight."""
    rows, width = weight.shape
    if not x.dtype == weight.dtype == jnp.bfloat16 or width % 64:
        return 0 if width % 8 else 1
    return 32 if rows * width <= 2**24 else 16


def _suits_gpu_kernel(x: Shaped, dense: Shaped | None) -> bool:
    """For one token, XLA may convert a whole dense weight to the result's type. For a few, its GEMM
    would end a fused call."""
    most = _MAX_GPU_TOKENS if dense is None else min(_dense_tokens(x, dense), _MAX_PLAIN_TOKENS)
    return not jax.export.is_symbolic_dim(_tokens(x)) and _tokens(x) <= most


def _lower(backend: str, **arguments: Any) -> jax.Array:
    x, dense = arguments["x"], arguments["weight"]
    if x.size == 0 or 0 in weight_shape(**arguments):
        return _reference(**arguments)
    if backend == "cpu" or _suits_gpu_kernel(x, dense):
        arguments["int8"] = _rounds_to_int8(backend, **arguments)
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


def _has_fused_kernel(x: Shaped, weight: Any, int8: bool | None, **planes: Any) -> bool:
    """Where this is false, a GPU's GEMM is faster."""
    tokens, (rows, width) = _tokens(x), weight_shape(weight, **planes)
    if jax.export.is_symbolic_dim(tokens) or not (tokens and rows and width):
        return False
    if weight is None:
        return bool(_rounds_to_int8("cuda", x, int8))
    return tokens <= _dense_tokens(x, weight)


def _splits_input(x: jax.Array, weight: dict[str, Any]) -> bool:
    return weights.may_be_split(x, -1) or weights.weight_may_be_split(1, **weight)


def _fuses(x: jax.Array, weight: dict[str, Any]) -> bool:
    split = _splits_input(x, weight) or weights.weight_may_be_split(0, **weight)
    return not split and _has_fused_kernel(x, **weight)


def fuses(x: jax.Array, weight: Weight) -> bool:
    """Whether, for the tokens and type of `x`, a norm, activation and residual share one kernel."""
    arguments = weights.weight_arguments(Checker("linear"), weight)
    return _fuses(x, arguments | {"int8": INT8_DEFAULT.value})


def _fused_shapes(x: Shaped, activation: Any, dtype: str, **weight: Any) -> Any:
    outputs = weight_shape(**weight)[0] // (2 if activation else 1)
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], outputs), dtype)}


def _fused_reference(
    x: jax.Array,
    norm: Any,
    eps: float,
    norm_offset: float,
    activation: Any,
    residual: Any,
    dtype: str,
    multiply: Callable[..., jax.Array] = _reference,
    **product: Any,
) -> jax.Array:
    if norm is not None:
        x = norm_reference.rms_norm(x, norm, eps, norm_offset)
    y = multiply(x=x, dtype="float32", **product)
    if activation:
        gate, up = jnp.split(round_to(y, dtype), 2, -1)
        return swiglu_reference.activate(gate, up, activation)
    return (y if residual is None else y + widen(residual)).astype(dtype)


def _fused_scratch(backend: str, x: Shaped, norm: Any, activation: Any, **rest: Any) -> Any:
    if backend != "cpu":
        return {}
    halves = _shapes(x, **rest)["y"] if activation else None
    normed = None if norm is None else x
    return {**_scratch(backend, x, **rest), "normed": normed, "halves": halves}


def _fused_lower(backend: str, **arguments: Any) -> jax.Array:
    x, norm = arguments["x"], arguments["norm"]
    fused = _has_fused_kernel(**arguments)
    if norm is not None and not (fused and (_tokens(x) == 1 or norm.dtype == x.dtype)):
        options = {"eps": arguments["eps"], "weight_offset": arguments["norm_offset"]}
        arguments.update(x=rms_norm(x, norm, **options, implementation="native"), norm=None)
    if fused:
        return _LINEAR_FUSED.call_kernel(backend, **arguments)
    # `vmap` has added tokens.
    fusion = {name: arguments.pop(name) for name in _FUSION}
    y = _lower(backend, **arguments)
    y = gated(y, fusion["activation"], 1, "native") if fusion["activation"] else y
    return y if fusion["residual"] is None else y + fusion["residual"]


_FUSION = ("norm", "eps", "norm_offset", "activation", "residual")

# For a few tokens on one device, where a launch costs as much as the work around the product.
_LINEAR_FUSED = Op(
    "linear_fused",
    operands={"x": "... _", **weight_axes("_", "_"), "bias": "_", "norm": "_", "residual": "... _"},
    results={"y": "... _"},
    shapes=_fused_shapes,
    reference=_fused_reference,
    # The product's own backward pass saves a quantised weight as it is.
    tangent_options={"multiply": _LINEAR},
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
    norm_offset: float = 0.0,
    activation: Activation | None = None,
    shards: int = 1,
    residual: ArrayLike | None = None,
    allow_int8: bool | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`x[..., in] @ weight[out, in].T + bias`, for a dense array or a `QuantizedTensor`.

    For the few tokens of a decode step, the norm, activation and residual share its kernel.

    Args:
      out_dtype: the result's type, by default that of `x`. Logits can stay float32 this way.
      norm: `[in]`. The product takes `rms_norm(x, norm, eps=eps)` in place of `x`.
      norm_offset: that norm's `weight_offset`.
      activation: "swiglu" gives `swiglu(linear(...), shards=shards)`.
        "geglu" gives `geglu`, and a `SwiGLU` gives `swiglu` with its options.
      residual: of the result's shape and type, and added to it last.
      allow_int8: whether kernels may round `x` to int8 for a quantised weight, which is fastest.
        Turn it off if a few of its channels are far larger than their neighbours. By
        default it is on, unless `default_allow_int8` says otherwise.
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
    norm_offset = check.number("norm_offset", norm_offset)
    check.that(
        norm is not None or not norm_offset, "norm_offset", "be 0 without a norm", norm_offset
    )
    allow_int8 = INT8_DEFAULT.value if allow_int8 is None else check.flag("allow_int8", allow_int8)
    arguments["int8"] = allow_int8 if arguments["qtype"] else None
    gating = None if activation is None else coefficients(check, activation)
    halves = 2 * check.integer("shards", shards)
    if gating:
        expected = f"have rows divisible by 2·shards = {halves}"
        check.that(rows % halves == 0, "weight", expected, f"shape {(rows, width)}")
    else:
        check.that(shards == 1, "shards", "be 1 without an activation", shards)
    if residual is not None:
        residual = check.floats("residual", residual, dtype=jnp.dtype(dtype))
        check.shape("residual", residual, (*x.shape[:-1], rows // 2 if gating else rows))

    others = [a for a in (arguments["bias"], norm, residual) if a is not None]
    double = "float64" in (dtype, x.dtype.name)
    wanted = gating or norm is not None or residual is not None
    whole = shards == 1 and not any(weights.may_be_split(a, -1) for a in others)
    if wanted and whole and not double and _fuses(x, arguments):
        added, residual = (None, residual) if gating else (residual, None)
        fusion = dict(
            norm=norm, eps=eps, norm_offset=norm_offset, activation=gating, residual=added
        )
        y = _LINEAR_FUSED(x=x, **arguments, **fusion, dtype=dtype, implementation=implementation)
    else:
        # Partial sums cross devices unrounded, and kernels write no float64.
        summed = "float32" if _splits_input(x, arguments) or dtype == "float64" else dtype
        summed = "float64" if x.dtype == jnp.float64 else summed
        if norm is not None:
            x = rms_norm(x, norm, eps=eps, weight_offset=norm_offset, implementation=implementation)
        y = _LINEAR(x=x, **arguments, dtype=summed, implementation=implementation).astype(dtype)
        y = gated(y, gating, shards, implementation) if gating else y
    return y if residual is None else y + residual
