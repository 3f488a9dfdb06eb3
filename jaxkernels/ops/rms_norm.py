"""RMS normalisation, alone and after a residual sum."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.reference import rms_norm as reference
from jaxkernels.reference.precision import gradients, wide_dtype, widen

_ROWS = "... _"


def weight_grad_shape(weight: Shaped | None, wanted: bool) -> Shaped | None:
    """Gradients of weights stay in float32 until they have been summed over devices."""
    if weight is None or not wanted:
        return None
    return like(weight, dtype=wide_dtype(weight.dtype))


def _backward_shapes(y_grad: Shaped, weight: Any, gate: Any, wrt: tuple[str, ...], **_: Any) -> Any:
    weight_grad = weight_grad_shape(weight, "weight" in wrt)
    return {"x_grad": y_grad, "weight_grad": weight_grad, "gate_grad": gate}


def _backward_scratch(backend: str, y_grad: Shaped, wrt: tuple[str, ...], **_: Any) -> Any:
    *tokens, width = y_grad.shape
    if backend == "cpu":
        parts = min_dim(max_dim(math.prod(tokens) // 8, 1), 64)
    else:  # One for each row of threads that the GPU runs at once, and at least those of one warp.
        parts = min_dim(math.prod(tokens), min(2**22 // width, 8192))
        parts = max_dim(parts, -(-CONSTANTS["rms_norm_warp_columns"] // width))
    return (
        {"partials": jax.ShapeDtypeStruct((parts, width), jnp.float32)} if "weight" in wrt else {}
    )


def _backward_reference(
    saved: str, y_grad: jax.Array, total_grad: jax.Array | None, wrt: tuple[str, ...], **named: Any
) -> tuple[jax.Array | None, ...]:
    def norm(x: jax.Array, weight: Any, gate: Any) -> jax.Array:
        return reference.rms_norm(x, weight, gate=gate, **named)

    x, weight, gate = (named.pop(name) for name in (saved, "weight", "gate"))
    x_grad, weight_grad, gate_grad = gradients(norm, y_grad, x, weight, gate)
    if total_grad is not None:
        x_grad += widen(total_grad)
    return x_grad.astype(x.dtype), weight_grad, None if gate is None else gate_grad.astype(x.dtype)


def _backward(name: str, saved: str) -> Op:
    return Op(
        f"{name}_backward",
        operands={saved: _ROWS, "weight": "_", "gate": _ROWS, "y_grad": _ROWS, "total_grad": _ROWS},
        results={"x_grad": _ROWS, "weight_grad": "_ | ...", "gate_grad": _ROWS},
        shapes=_backward_shapes,
        reference=partial(_backward_reference, saved),
        scratch=_backward_scratch,
    )


_RMS_NORM = Op(
    "rms_norm",
    operands={"x": _ROWS, "weight": "_", "residual": _ROWS, "gate": _ROWS},
    results={"y": _ROWS},
    shapes=lambda x, **_: {"y": x},
    reference=reference.rms_norm,
    backward=Backward(
        _backward("rms_norm", "x"), {name: f"{name}_grad" for name in ("x", "weight", "gate")}
    ),
)

_ADD_RMS_NORM = Op(
    "add_rms_norm",
    operands={"x": _ROWS, "residual": _ROWS, "weight": "_"},
    results={"y": _ROWS, "total": _ROWS},
    shapes=lambda x, **_: {"y": x, "total": x},
    reference=reference.add_rms_norm,
    backward=Backward(
        _backward("add_rms_norm", "total"),
        {"x": "x_grad", "residual": "x_grad", "weight": "weight_grad"},
        optional=("total_grad",),
    ),
)


def norm_options(check: Checker, eps: float, weight_offset: float) -> dict[str, Any]:
    return {
        "eps": check.number("eps", eps, minimum=0),
        "weight_offset": check.number("weight_offset", weight_offset),
    }


@public(traced=("residual", "gate"))
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Scales each row to a root mean square of 1, then multiplies it by a weight.

    That is `x / sqrt(mean(x²) + eps) · (weight + weight_offset)`, over the last axis.

    Args:
      x: `[..., W]`.
      weight: `[W]`, or None for no scaling.
      weight_offset: is added to the weight. Gemma has 1.
      residual: of the shape and type of `x`. It is added to the result before that is rounded.
      gate: of the shape and type of `x`. The result is multiplied by `silu(gate)`. It cannot be
        given with `residual`.

    Returns:
      An array of the shape and type of `x`.

    >>> x, weight = jnp.array([[3.0, -3.0]]), jnp.array([1.0, 2.0])
    >>> print(jk.rms_norm(x, weight))
    [[ 1. -2.]]
    """
    check = Checker("rms_norm")
    x = check.floats("x", x, min_rank=1)
    check.that(gate is None or residual is None, "gate", "be None with a residual", "both")
    return _RMS_NORM(
        x=x,
        gate=None if gate is None else check.matching("gate", gate, x),
        residual=None if residual is None else check.matching("residual", residual, x),
        weight=check.weight("weight", weight, x.shape[-1]),
        implementation=implementation,
        **norm_options(check, eps, weight_offset),
    )


@public()
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds a layer's output to the residual stream and normalises the sum, in one kernel.

    Args:
      x: `[..., W]`.
      residual: of the shape and type of `x`.
      weight: `[W]` or None. It, `eps` and `weight_offset` are those of `rms_norm`.

    Returns:
      `(rms_norm(total), total)`, both like `x`. `total` is `x + residual`, rounded to their type.

    >>> normed, total = jk.add_rms_norm(jnp.array([[1.0, -1.0]]), jnp.array([[2.0, -2.0]]))
    >>> print(normed, total)
    [[ 1. -1.]] [[ 3. -3.]]
    """
    check = Checker("add_rms_norm")
    x = check.floats("x", x, min_rank=1)
    return _ADD_RMS_NORM(
        x=x,
        residual=check.matching("residual", residual, x),
        weight=check.weight("weight", weight, x.shape[-1]),
        implementation=implementation,
        **norm_options(check, eps, weight_offset),
    )
