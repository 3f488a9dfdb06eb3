"""`linear`: a product, with the norm before it and the activation and residual after it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker, Implementation, Op, Shaped, public
from jaxkernels._core.exactness import THROUGHOUT, checked_exact, refuse_split
from jaxkernels.ops.linear import product, weights
from jaxkernels.ops.linear.weights import Weight, weight_axes, weight_shape
from jaxkernels.ops.rms_norm import rms_norm
from jaxkernels.ops.swiglu import Activation, coefficients, gated
from jaxkernels.reference import rms_norm as norm_reference
from jaxkernels.reference import swiglu as swiglu_reference
from jaxkernels.reference.precision import round_to, widen

_MAX_FUSED_TOKENS = 256  # a large batch of decoding sequences
_MAX_NORMED_TOKENS = 32  # With more, a GPU's blocks would each repeat too much of the norm.
# On Hopper, a larger quantised weight with more tokens goes faster through a kernel with no norm.
_HOPPER_NORMED_VALUES, _HOPPER_NORMED_TOKENS = 2**23, 16


def _has_fused_kernel(x: Shaped, weight: Any, **planes: Any) -> bool:
    """Where this is false, a GPU's GEMM is faster."""
    tokens, (rows, width) = product.tokens_of(x), weight_shape(weight, **planes)
    if jax.export.is_symbolic_dim(tokens) or not tokens * rows * width:
        return False
    if planes.get("exact"):
        return width == x.shape[-1] and tokens <= _MAX_FUSED_TOKENS
    if planes["transposed"]:
        return False
    if weight is None:
        return width == x.shape[-1] and tokens <= min(product.quantized_tokens(), _MAX_FUSED_TOKENS)
    return tokens <= product.dense_tokens(x, weight)


def _splits_input(x: jax.Array, weight: dict[str, Any]) -> bool:
    return weights.may_be_split(x, -1) or weights.weight_may_be_split(1, **weight)


def _fuses(x: jax.Array, weight: dict[str, Any]) -> bool:
    split = _splits_input(x, weight) or weights.weight_may_be_split(0, **weight)
    return not split and _has_fused_kernel(x, **weight)


def fuses(x: jax.Array, weight: Weight) -> bool:
    """Whether, for the tokens and type of `x`, a norm, activation and residual share one kernel."""
    arguments = weights.product_arguments(Checker("linear"), x, weight, False, None)
    return _fuses(x, arguments | {"exact": THROUGHOUT.value})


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
    multiply: Callable[..., jax.Array] = product.plain_reference,
    **factors: Any,
) -> jax.Array:
    if norm is not None:
        x = norm_reference.rms_norm(x, norm, eps, norm_offset)
    y = multiply(x=x, dtype="float32", **factors)
    if activation:
        gate, up = jnp.split(round_to(y, dtype), 2, -1)
        return swiglu_reference.activate(gate, up, activation)
    return (y if residual is None else y + widen(residual)).astype(dtype)


def _fused_scratch(backend: str, x: Shaped, norm: Any, activation: Any, **rest: Any) -> Any:
    if backend != "cpu":
        return {}
    halves = product.shapes(x, **rest)["y"] if activation else None
    normed = None if norm is None else x
    return {**product.scratch(backend, x, **rest), "normed": normed, "halves": halves}


def _fuses_norm(x: Shaped, norm: Shaped, qtype: str | None, **rest: Any) -> bool:
    if rest.get("exact"):  # A kernel with the norm in it rounds at other places.
        return False
    if product.tokens_of(x) == 1 and (qtype is None or product.rounds_to_int8("cuda", x, **rest)):
        return True
    is_narrow = x.dtype == jnp.bfloat16 and (qtype is not None or norm.dtype == x.dtype)
    is_large = qtype and math.prod(weight_shape(qtype=qtype, **rest)) > _HOPPER_NORMED_VALUES
    most = _HOPPER_NORMED_TOKENS if is_large and product.has_fast_gemm() else _MAX_NORMED_TOKENS
    return is_narrow and product.tokens_of(x) <= most


def _fused_lower(backend: str, **arguments: Any) -> jax.Array:
    x, norm = arguments["x"], arguments["norm"]
    fused = _has_fused_kernel(**arguments)
    if norm is not None and not (fused and _fuses_norm(**arguments)):
        options = {"eps": arguments["eps"], "weight_offset": arguments["norm_offset"]}
        arguments.update(x=rms_norm(x, norm, **options, implementation="native"), norm=None)
    if fused:
        return _LINEAR_FUSED.call_kernel(
            backend, **arguments | product.for_kernel(backend, **arguments)
        )
    # `vmap` has added tokens.
    fusion = {name: arguments.pop(name) for name in _FUSION}
    y = product.lower(backend, **arguments)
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
    tangent_options={"multiply": product.LINEAR},
    scratch=_fused_scratch,
    lower=_fused_lower,
    read_early=product.WEIGHT_OPERANDS,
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
    transposed: bool = False,
    exact: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`x @ weight.T + bias`, for a dense or quantised weight.

    It can also do the norm before the product, and the activation and residual after it. For the
    few tokens of a decode step, those share the product's kernel.

    Args:
      x: `[..., in]`.
      weight: `[out, in]`, an array or a `QuantizedTensor`.
      bias: `[out]`.
      out_dtype: the result's type, by default that of `x`. Logits can stay float32 this way.
      norm: `[in]`. The product takes `rms_norm(x, norm, eps=eps)` in place of `x`.
      norm_offset: that norm's `weight_offset`.
      activation: "swiglu" gives `swiglu(linear(...), shards=shards)`, so the weight has the gate's
        rows first. "geglu" gives `geglu`, and a `SwiGLU` gives `swiglu` with its options.
      residual: of the result's shape and type, and added to it last.
      allow_int8: whether kernels may round `x` to int8 for a quantised weight, which is fastest.
        Turn it off if a few of its channels are far larger than their neighbours. By
        default it is on, unless `default_allow_int8` says otherwise.
      transposed: `weight` is a dense `[in, out]` array, as Flax stores it. It is not copied.
      exact: a token's result is the same to the bit among any number of others. It also equals
        that of the norm, product, activation and addition as separate calls.

    Returns:
      `[..., out]`, or `[..., out/2]` with an activation.

    >>> x, weight = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    >>> print(jk.linear(x, weight))
    [[1. 2. 3.]]
    >>> gate_up = jk.quantize(jnp.ones((2 * 48, 32)), "Q8_0")
    >>> jk.linear(jnp.ones((1, 32)), gate_up, norm=jnp.ones(32), activation="swiglu").shape
    (1, 48)
    """
    check = Checker("linear")
    x = check.floats("x", x, min_rank=1)
    arguments = weights.product_arguments(check, x, weight, transposed, allow_int8)
    rows, width = weight_shape(**arguments)
    arguments.update(bias=check.weight("bias", bias, rows), width=width)
    dtype = check.float_dtype("out_dtype", x.dtype if out_dtype is None else out_dtype).name
    norm, eps = check.weight("norm", norm, x.shape[-1]), check.number("eps", eps, minimum=0)
    norm_offset = check.number("norm_offset", norm_offset)
    check.that(
        norm is not None or not norm_offset, "norm_offset", "be 0 without a norm", norm_offset
    )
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

    arguments |= checked_exact(check, exact, implementation, x.dtype, dtype)
    implementation, exact = arguments.pop("implementation"), arguments["exact"]
    if exact:
        refuse_split(check, "the last axis of x", x, -1)
        refuse_split(
            check, "the weight's inputs", weights.matrix_of(**arguments), int(not transposed)
        )

    others = [a for a in (arguments["bias"], norm, residual) if a is not None]
    double = "float64" in (dtype, x.dtype.name)
    wanted = gating or norm is not None or residual is not None
    whole = (
        shards == 1
        and not (gating and transposed)
        and not any(weights.may_be_split(a, -1) for a in others)
    )
    if wanted and whole and not double and _fuses(x, arguments):
        added, residual = (None, residual) if gating else (residual, None)
        fusion = dict(
            norm=norm, eps=eps, norm_offset=norm_offset, activation=gating, residual=added
        )
        y = _LINEAR_FUSED(x=x, **arguments, **fusion, dtype=dtype, implementation=implementation)
    else:
        # Partial sums cross devices unrounded, and kernels write no float64.
        is_partial = not exact and _splits_input(x, arguments)
        summed = "float32" if is_partial or dtype == "float64" else dtype
        summed = "float64" if x.dtype == jnp.float64 else summed
        if norm is not None:
            x = rms_norm(x, norm, eps=eps, weight_offset=norm_offset, implementation=implementation)
        x = weights.padded(x, weight)
        y = product.LINEAR(x=x, **arguments, dtype=summed, implementation=implementation)
        y = y.astype(dtype)
        y = gated(y, gating, shards, implementation) if gating else y
    return y if residual is None else y + residual
