"""`linear`: a product, with the norm before it and the activation and residual after it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker, Implementation, public
from jaxkernels._core.exactness import THROUGHOUT, checked_exact, refuse_split
from jaxkernels._core.sharding.explicit import may_be_split
from jaxkernels.ops.linear import fused, product, weights
from jaxkernels.ops.linear.weights import Weight, weight_shape
from jaxkernels.ops.rms_norm import rms_norm
from jaxkernels.ops.swiglu import Activation, coefficients, gated


def _splits_input(x: jax.Array, weight: dict[str, Any]) -> bool:
    return may_be_split(x, -1) or weights.weight_may_be_split(1, **weight)


def _fuses(x: jax.Array, weight: dict[str, Any]) -> bool:
    split = _splits_input(x, weight) or weights.weight_may_be_split(0, **weight)
    return not split and fused.has_kernel(x, **weight)


def fuses(x: jax.Array, weight: Weight) -> bool:
    """Whether, for the tokens and type of `x`, a norm, activation and residual share one kernel."""
    arguments = weights.product_arguments(Checker("linear"), x, weight, False, None)
    return _fuses(x, arguments | {"exact": THROUGHOUT.value})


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

    has_extras = gating or norm is not None or residual is not None
    can_fuse = (
        shards == 1
        and not (gating and transposed)
        and "float64" not in (dtype, x.dtype.name)
        and not any(
            a is not None and may_be_split(a, -1) for a in (arguments["bias"], norm, residual)
        )
    )
    if has_extras and can_fuse and _fuses(x, arguments):
        # The kernel ends with an activation or a residual, but not with both.
        added, residual = (None, residual) if gating else (residual, None)
        fusion = dict(
            norm=norm, eps=eps, norm_offset=norm_offset, activation=gating, residual=added
        )
        y = fused.LINEAR_FUSED(
            x=x, **arguments, **fusion, dtype=dtype, implementation=implementation
        )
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
