"""Softmax, with a scale and a causal mask."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.reference import softmax as reference
from jaxkernels.reference.precision import gradients

_ROWS = "... _"


def _scratch(backend: str, x: Shaped, **_: Any) -> Any:
    """The maximum and the sums of each piece of a wide row."""
    pieces = -(-x.shape[-1] // CONSTANTS["softmax_piece"])
    shape = (math.prod(x.shape[:-1]), pieces, CONSTANTS["softmax_sums_floats"])
    return {"partials": jax.ShapeDtypeStruct(shape, jnp.float32)} if pieces > 1 else {}


def _backward_reference(
    x: jax.Array, visible: jax.Array | None, y_grad: jax.Array, scale: float, **_: Any
) -> jax.Array:
    return gradients(lambda x: reference.softmax(x, visible, scale), y_grad, x)[0].astype(x.dtype)


# It starts again from x, since a rounded y gives a poor gradient where one column dominates.
_BACKWARD = Op(
    "softmax_backward",
    operands={"x": _ROWS, "visible": "...", "y_grad": _ROWS},
    results={"x_grad": _ROWS},
    shapes=lambda x, **_: {"x_grad": x},
    reference=_backward_reference,
    scratch=_scratch,
)

_SOFTMAX = Op(
    "softmax",
    operands={"x": _ROWS, "visible": "..."},
    results={"y": _ROWS},
    shapes=lambda x, **_: {"y": x},
    reference=reference.softmax,
    backward=Backward(_BACKWARD, {"x": "x_grad"}),
    scratch=_scratch,
)


@public()
def softmax(
    x: ArrayLike,
    *,
    scale: float = 1.0,
    causal: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.nn.softmax(x · scale)` over the last axis. The result has the shape and type of `x`.

    With `causal`, `x` is `[..., Tq, Tk]`, the scores of queries against keys, and row `i` sees the
    columns up to `i + Tk − Tq`. The others give exactly 0, whatever they hold.

    >>> print(jk.softmax(jnp.zeros((2, 2)), causal=True))
    [[1.  0. ]
     [0.5 0.5]]
    """
    check = Checker("softmax")
    causal = check.flag("causal", causal)
    x = check.floats("x", x, min_rank=2 if causal else 1)
    check.that(x.shape[-1] < 2**31, "x", "have fewer than 2³¹ columns", f"shape {x.shape}")
    visible = None
    if causal:  # As an operand, the mask follows its rows when devices split them.
        queries, keys = x.shape[-2:]
        counts = jnp.arange(queries, dtype=jnp.int32) + (keys - queries + 1)
        visible = jnp.broadcast_to(counts, x.shape[:-1])
    scale = check.number("scale", scale)
    return _SOFTMAX(x=x, visible=visible, scale=scale, implementation=implementation)
