"""`route`: from a router's logits to each token's experts and their weights."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.reference.experts import route as reference
from jaxkernels.reference.precision import gradients, wide_dtype

_MAX_EXPERTS = 4096


def _shapes(logits: Shaped, top_k: int, **_: Any) -> Any:
    ids = like(logits, shape=(*logits.shape[:-1], top_k), dtype=jnp.int32)
    return {"weights": like(ids, dtype=wide_dtype(logits.dtype)), "ids": ids}


def _backward_reference(logits: jax.Array, weights_grad: jax.Array, **rest: Any) -> jax.Array:
    (grad,) = gradients(lambda z: reference.weights_of(z, **rest), weights_grad, logits)
    return grad.astype(logits.dtype)


_BACKWARD = Op(
    "route_backward",
    operands=dict.fromkeys(("logits", "ids", "weights_grad"), "... _"),
    results={"logits_grad": "... _"},
    shapes=lambda logits, **_: {"logits_grad": logits},
    reference=_backward_reference,
)

_ROUTE = Op(
    "route",
    operands={"logits": "... _", "choice_bias": "_"},
    results={"weights": "... _", "ids": "... _"},
    shapes=_shapes,
    reference=reference.route,
    backward=Backward(_BACKWARD, {"logits": "logits_grad"}),
)


@public(static=("top_k",), traced=("choice_bias",))
def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    choice_bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Chooses `top_k` experts for each token, and the weights with which `experts` mixes them.

    Args:
      logits: `[..., E]`, from the router's projection. The kernel takes up to 4,096 experts.
      score: the function that turns logits into scores. The chosen scores are the weights.
      renormalize: whether a token's weights are divided by their sum.
      choice_bias: `[E]`. It is added to the scores for the choice, but not for the weights.
      num_groups: divides the experts into this many equal groups of consecutive ids.
      top_groups: choose only within this many groups, those whose two best experts sum highest.
      scale: multiplies the weights, last.

    Returns:
      float32 weights and int32 ids, both `[..., top_k]`, from the best down. Among equals the lower
      id comes first. Ids are always in range and distinct. The weights are differentiable.

    >>> weights, ids = jk.route(jnp.log(jnp.array([[0.1, 0.2, 0.1, 0.6]])), 2)
    >>> print(weights, ids)
    [[0.75 0.25]] [[3 1]]
    """
    check = Checker("route")
    logits = check.floats("logits", logits, min_rank=1)
    experts = logits.shape[-1]
    expected, got = f"have a last axis of 1 to {_MAX_EXPERTS} experts", f"shape {logits.shape}"
    check.that(experts > 0, "logits", expected, got)
    check.kernel_limit(experts <= _MAX_EXPERTS, "logits", expected, got, implementation)
    groups = check.integer("num_groups", num_groups)
    check.that(experts % groups == 0, "num_groups", f"divide the {experts} experts", groups)
    kept = groups if top_groups is None else check.integer("top_groups", top_groups)
    check.that(kept <= groups, "top_groups", f"be at most num_groups, {groups}", kept)
    most = experts // groups * kept
    expected = f"be at most the {most} experts that there are to choose from"
    check.that(check.integer("top_k", top_k) <= most, "top_k", expected, top_k)
    return _ROUTE(
        logits=logits,
        choice_bias=jax.lax.stop_gradient(check.weight("choice_bias", choice_bias, experts)),
        top_k=int(top_k),
        num_groups=groups,
        top_groups=kept,
        score=check.choice("score", score, ("softmax", "sigmoid")),
        renormalize=check.flag("renormalize", renormalize),
        scale=check.number("scale", scale),
        implementation=implementation,
    )
