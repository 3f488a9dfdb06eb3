"""A short causal convolution of each channel, for training and for inference."""

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Backward, Checker, Implementation, Op, Shaped, public
from jaxkernels.ops.recurrent import sequences
from jaxkernels.ops.rms_norm import weight_grad_shape
from jaxkernels.reference.precision import gradients
from jaxkernels.reference.recurrent import causal_conv1d as reference

_MAX_TAPS = 8
_OPERANDS = {"x": "... _ C", "weight": "C _", "bias": "C", "segment_ids": "... _"}


def _backward_shapes(x: Shaped, weight: Shaped, bias: Shaped | None, **_: Any) -> Any:
    grads = {"weight_grad": weight_grad_shape(weight, True)}
    return {"x_grad": x, **grads, "bias_grad": weight_grad_shape(bias, True)}


def _backward_reference(
    x: jax.Array, weight: jax.Array, bias: Any, y_grad: jax.Array, wrt: tuple[str, ...], **rest: Any
) -> Any:
    x_grad, *others = gradients(partial(reference.causal_conv1d, **rest), y_grad, x, weight, bias)
    return x_grad.astype(x.dtype), *others


def _backward_scratch(backend: str, x: Shaped, weight: Shaped, **_: Any) -> Any:
    *rows, tokens, channels = x.shape
    parts = math.prod(rows) * -(-tokens // CONSTANTS["conv_gradient_tokens"])
    partials = jax.ShapeDtypeStruct((parts, channels * (weight.shape[1] + 1)), jnp.float32)
    return {} if backend == "cpu" else {"partials": partials}


_BACKWARD = Op(
    "causal_conv1d_backward",
    operands=_OPERANDS | {"y_grad": "... _ C"},
    results={"x_grad": "... _ C", "weight_grad": "C _ | ...", "bias_grad": "C | ..."},
    shapes=_backward_shapes,
    reference=_backward_reference,
    scratch=_backward_scratch,
)

_CAUSAL_CONV1D = Op(
    "causal_conv1d",
    operands=_OPERANDS,
    results={"y": "... _ C"},
    shapes=lambda x, **_: {"y": x},
    reference=reference.causal_conv1d,
    backward=Backward(_BACKWARD, {name: f"{name}_grad" for name in ("x", "weight", "bias")}),
    read_early=("weight", "bias"),
)

_STEP = Op(
    "causal_conv1d_step",
    operands={"x": "_ C", "weight": "C _", "bias": "C", "states": "_ _ C", **sequences.RAGGED_AXES},
    results={"y": "_ C", "states": "_ _ C"},
    shapes=lambda x, states, **_: {"y": x, "states": states},
    reference=reference.causal_conv1d_step,
    no_derivative=sequences.inference_only("causal_conv1d"),
    read_early=("weight", "bias", *sequences.RAGGED_AXES),
)


def _checked_filter(
    check: Checker, x: jax.Array, weight: Any, bias: Any, activation: Any, implementation: Any
) -> dict[str, Any]:
    weight, channels = check.floats("weight", weight), x.shape[-1]
    fits = weight.ndim == 2 and weight.shape[0] == channels and weight.shape[1] > 0
    expected, got = f"be [{channels}, taps], with 1 to {_MAX_TAPS} taps", f"shape {weight.shape}"
    check.that(fits, "weight", expected, got)
    check.kernel_limit(weight.shape[1] <= _MAX_TAPS, "weight", expected, got, implementation)
    has_silu = check.choice("activation", activation, (None, "silu")) == "silu"
    return {"weight": weight, "bias": check.weight("bias", bias, channels), "has_silu": has_silu}


@public(labels=("segment_ids",))
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Literal["silu"] | None = None,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Convolves each channel with a short filter of its own, over the token and those before it.

    That is `y[t] = Σⱼ weight[:, j] · x[t − taps + 1 + j] + bias`, with zeros before the start.

    Args:
      x: `[..., T, C]`.
      weight: `[C, taps]`. The last tap multiplies the token itself. The kernel takes up to 8.
      bias: `[C]`.
      activation: "silu" is applied to the result.
      segment_ids: `[..., T]`. The convolution starts afresh wherever they change.

    Returns:
      An array like `x`.

    >>> x, weight = jnp.array([[1.0], [2.0], [3.0]]), jnp.array([[10.0, 1.0]])
    >>> print(jk.causal_conv1d(x, weight).ravel())
    [ 1. 12. 23.]
    """
    check = Checker("causal_conv1d")
    x = check.floats("x", x, min_rank=2)
    return _CAUSAL_CONV1D(
        x=x,
        segment_ids=check.labels("segment_ids", segment_ids, x.shape[:-1]),
        implementation=implementation,
        **_checked_filter(check, x, weight, bias, activation, implementation),
    )


@public(traced=("bias", "query_starts"))
def causal_conv1d_step(
    x: ArrayLike,
    weight: ArrayLike,
    states: ArrayLike,
    slots: ArrayLike,
    context_lens: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Literal["silu"] | None = None,
    query_starts: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`causal_conv1d` for inference: it continues `S` sequences from the inputs that it has kept.

    `weight`, `bias` and `activation` are those of `causal_conv1d`. `slots`, `context_lens` and
    `query_starts` are those of `gated_delta_rule_step`.

    Args:
      x: the new tokens: `[S, C]`, or `[T, C]` with `query_starts`.
      states: a pool of `[slots, taps − 1, C]`, of the type of `x`: each sequence's last inputs, the
        oldest first. If it is donated, it is updated in place.

    Returns:
      `(y, states)`: an array like `x`, and the updated pool.

    >>> weight, states, slots = jnp.array([[10.0, 1.0]]), jnp.zeros((4, 1, 1)), jnp.array([2])
    >>> for length in (1, 2, 3):
    ...     x = jnp.array([[float(length)]])
    ...     y, states = jk.causal_conv1d_step(x, weight, states, slots, jnp.array([length]))
    ...     print(y)
    [[1.]]
    [[12.]]
    [[23.]]
    """
    check = Checker("causal_conv1d_step")
    x = check.floats("x", x)
    check.that(x.ndim == 2, "x", "be [tokens, channels]", f"shape {x.shape}")
    arguments = _checked_filter(check, x, weight, bias, activation, implementation)
    shape = arguments["weight"].shape[1] - 1, x.shape[1]
    return _STEP(
        x=x,
        states=sequences.checked_states(check, states, shape, x.dtype),
        implementation=implementation,
        **arguments,
        **sequences.checked_ragged(check, x.shape[0], slots, context_lens, query_starts),
    )
