"""The gated SiLU activation."""

from functools import partial
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.reference import swiglu as reference
from jaxkernels.reference.precision import gradients

_ROWS = "... F"


def _shapes(x: Shaped, up: Shaped | None, **_: Any) -> Any:
    return {"y": like(x, shape=(*x.shape[:-1], x.shape[-1] // 2)) if up is None else x}


def _factor_sizes(x: Shaped, up: Shaped | None, width: int, **_: Any) -> dict[str, int]:
    return {"F": x.shape[-1] // (2 * width)} if up is None else {}


def _backward_reference(
    x: jax.Array, up: jax.Array | None, y_grad: jax.Array, wrt: tuple[str, ...], **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    grads = gradients(partial(reference.swiglu, **options), y_grad, x, up)
    return jax.tree.map(lambda grad: grad.astype(x.dtype), grads)


_BACKWARD = Op(
    "swiglu_backward",
    operands={"x": _ROWS, "up": _ROWS, "y_grad": _ROWS},
    results={"x_grad": _ROWS, "up_grad": _ROWS},
    shapes=lambda x, up, **_: {"x_grad": x, "up_grad": up},
    reference=_backward_reference,
    factor_sizes=_factor_sizes,
)

_SWIGLU = Op(
    "swiglu",
    operands={"x": _ROWS, "up": _ROWS},
    results={"y": _ROWS},
    shapes=_shapes,
    reference=reference.swiglu,
    factor_sizes=_factor_sizes,
    backward=Backward(_BACKWARD, {"x": "x_grad", "up": "up_grad"}),
)


@public()
def swiglu(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    gate: Literal["first", "second"] = "first",
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """`silu(gate half) · other half`, from `[..., 2F]` to `[..., F]`; with `up`, `silu(x) · up`.

    With `shards=n` the last axis is `n` pairs of halves in a row, so that devices can split it.
    """
    check = Checker("swiglu")
    x = check.floats("x", x, min_rank=1)
    check.choice("gate", gate, ("first", "second"))
    halves = 2 * check.integer("shards", shards)
    if up is None:
        expected = f"have a last axis divisible by 2·shards = {halves}"
        check.that(x.shape[-1] % halves == 0, "x", expected, f"shape {x.shape}")
    else:
        up = check.matching("up", up, x)
        check.that(gate == "first", "gate", "be 'first' when up is given", repr(gate))
    width = max(x.shape[-1] // halves, 1)
    return _SWIGLU(x=x, up=up, gate=gate, width=width, implementation=implementation)
