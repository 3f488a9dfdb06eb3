"""The gated activations: SwiGLU, with its options, and GeGLU."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.reference import swiglu as reference
from jaxkernels.reference.precision import gradients
from jaxkernels.reference.swiglu import Coefficients

_ROWS = "... F"
# GELU's tanh form is g · (1 + tanh z) / 2 = g · sigmoid(2z), with z = √(2/π) · (g + 0.044715 g³).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_NAMED = {
    "swiglu": (1.0, 0.0, math.inf, 0.0),
    "geglu": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE, math.inf, 0.0),
}


def _swiglu_coefficients(check: Checker, limit: Any, alpha: Any, up_offset: Any) -> Coefficients:
    limit = math.inf if limit is None else check.number("limit", limit, minimum=0)
    return check.number("alpha", alpha), 0.0, limit, check.number("up_offset", up_offset)


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """Stands for `swiglu` with these options, as the `activation=` of `linear` or `experts`.

    >>> gpt_oss = jk.SwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)
    >>> jk.linear(jnp.ones((3, 8)), jnp.ones((2 * 16, 8)), activation=gpt_oss).shape
    (3, 16)
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        _swiglu_coefficients(Checker("SwiGLU"), self.limit, self.alpha, self.up_offset)


Activation = Literal["swiglu", "geglu"] | SwiGLU


def coefficients(check: Checker, activation: Activation) -> Coefficients:
    """Checks an `activation=`, and gives it as the option that references and kernels take."""
    if isinstance(activation, SwiGLU):
        return _swiglu_coefficients(check, activation.limit, activation.alpha, activation.up_offset)
    known = isinstance(activation, str) and activation in _NAMED
    check.that(known, "activation", "be one of 'swiglu', 'geglu' or a SwiGLU", repr(activation))
    return _NAMED[activation]


def _shapes(x: Shaped, up: Shaped | None, **_: Any) -> Any:
    return {"y": like(x, shape=(*x.shape[:-1], x.shape[-1] // 2)) if up is None else x}


def _factor_sizes(x: Shaped, up: Shaped | None, width: int, **_: Any) -> dict[str, int]:
    return {"F": x.shape[-1] // (2 * width)} if up is None else {}


def _backward_reference(
    x: jax.Array, up: jax.Array | None, y_grad: jax.Array, wrt: tuple[str, ...], **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    grads = gradients(partial(reference.swiglu, **options), y_grad, x, up)
    return jax.tree.map(lambda grad: grad.astype(x.dtype), grads)


def _op(name: str) -> Op:
    backward = Op(
        f"{name}_backward",
        operands={"x": _ROWS, "up": _ROWS, "y_grad": _ROWS},
        results={"x_grad": _ROWS, "up_grad": _ROWS},
        shapes=lambda x, up, **_: {"x_grad": x, "up_grad": up},
        reference=_backward_reference,
        factor_sizes=_factor_sizes,
    )
    return Op(
        name,
        operands={"x": _ROWS, "up": _ROWS},
        results={"y": _ROWS},
        shapes=_shapes,
        reference=reference.swiglu,
        factor_sizes=_factor_sizes,
        backward=Backward(backward, {"x": "x_grad", "up": "up_grad"}),
    )


_SWIGLU, _GEGLU = _op("swiglu"), _op("geglu")


def _halves(check: Checker, x: Any, up: Any, gate: str, shards: int) -> dict[str, Any]:
    """The operands, and the options that say where the halves lie."""
    x = check.floats("x", x, min_rank=1)
    check.choice("gate", gate, ("first", "second"))
    halves = 2 * check.integer("shards", shards)
    if up is None:
        expected = f"have a last axis divisible by 2·shards = {halves}"
        check.that(x.shape[-1] % halves == 0, "x", expected, f"shape {x.shape}")
    else:
        up = check.matching("up", up, x)
        check.that(gate == "first", "gate", "be 'first' when up is given", repr(gate))
    return {"x": x, "up": up, "gate": gate, "width": max(x.shape[-1] // halves, 1)}


def gated(
    x: jax.Array, activation: Coefficients, shards: int, implementation: Implementation
) -> jax.Array:
    """The activation of packed halves, gate first, for an op that has checked `activation=`."""
    op = _GEGLU if activation == _NAMED["geglu"] else _SWIGLU
    halves = _halves(Checker(op.name), x, None, "first", shards)
    return op(**halves, activation=activation, implementation=implementation)


@public(static=("activation",))
def activate(
    x: jax.Array, activation: Activation, *, shards: int = 1, implementation: Implementation = None
) -> jax.Array:
    """What `linear(activation=)` does with a product, for one that was made some other way."""
    return gated(x, coefficients(Checker("linear"), activation), shards, implementation)


@public()
def swiglu(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    gate: Literal["first", "second"] = "first",
    shards: int = 1,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    implementation: Implementation = None,
) -> jax.Array:
    """The gated activation of a feed-forward layer: `silu(gate) · up`.

    With all its options it is `g · sigmoid(alpha · g) · (clip(up, ±limit) + up_offset)`, where
    `g = min(gate, limit)`. gpt-oss has `limit=7, alpha=1.702, up_offset=1`.

    Args:
      x: `[..., 2F]`, the gate and `up` side by side, as one projection gives them. If `up` is
        given, it is the gate alone, `[..., F]`.
      up: of the shape and type of `x`.
      gate: which half of `x` is the gate.
      shards: for tensor parallelism. The last axis of `x` is this many equal parts, each with its
        own two halves, so that a device that holds one part needs nothing from the others.

    Returns:
      `[..., F]`, of the type of `x`.

    >>> x = jnp.array([[0.0, 20.0, 5.0, 2.0]])  # two gates, then the values that they scale
    >>> print(jk.swiglu(x))
    [[ 0. 40.]]
    """
    check = Checker("swiglu")
    halves = _halves(check, x, up, gate, shards)
    activation = _swiglu_coefficients(check, limit, alpha, up_offset)
    return _SWIGLU(**halves, activation=activation, implementation=implementation)


@public()
def geglu(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    gate: Literal["first", "second"] = "first",
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """`gelu(gate) · up`, with the tanh form of GELU, as in Gemma.

    The arguments are those of `swiglu`: `[..., 2F]`, or two arrays `[..., F]`, give `[..., F]`.

    >>> print(jk.geglu(jnp.array([[0.0, 20.0]]), jnp.array([[5.0, 2.0]])))
    [[ 0. 40.]]
    """
    halves = _halves(Checker("geglu"), x, up, gate, shards)
    return _GEGLU(**halves, activation=_NAMED["geglu"], implementation=implementation)
