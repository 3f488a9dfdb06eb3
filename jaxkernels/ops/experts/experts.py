"""`experts`: a feed-forward layer in which each token uses a few of many pairs of matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, public
from jaxkernels._core.exactness import checked_exact, refuse, refuse_split
from jaxkernels._core.sharding.explicit import may_be_split
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.arrays.quantized_tensor import QuantizedTensor, planes_of
from jaxkernels.ops.experts.layer import EXPERTS
from jaxkernels.ops.linear.weights import Weight, int8
from jaxkernels.ops.swiglu import Activation, coefficients
from jaxkernels.reference.precision import wide_dtype


def _stack(
    check: Checker, name: str, stack: Weight, bias: Any, allow_int8: bool | None
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """A product's shape, and its operands and options."""
    parts: dict[str, Any] = dict.fromkeys(("weight", *Planes._fields, "qtype", "bias"))
    if isinstance(stack, QuantizedTensor):
        parts.update(planes_of(check.op, stack, (3,), name)._asdict(), qtype=stack.qtype)
        shape = stack.shape
    else:
        parts["weight"] = check.floats(name, stack)
        shape = parts["weight"].shape
        check.that(len(shape) == 3, name, "be [E, out, in]", f"shape {shape}")
    if bias is not None:
        parts["bias"] = check.floats(f"{name}_bias", bias)
        check.shape(f"{name}_bias", parts["bias"], shape[:2])
    parts["int8"] = int8(check, parts["qtype"], allow_int8)
    return shape, {f"{name}_{key}": value for key, value in parts.items()}


@public(traced=("gate_up_bias", "down_bias", "residual"))
def experts(
    x: ArrayLike,
    gate_up: Weight,
    down: Weight,
    ids: ArrayLike,
    weights: ArrayLike,
    *,
    activation: Activation = "swiglu",
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    shards: int = 1,
    allow_int8: bool | None = None,
    exact: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The feed-forward layer of a mixture of experts, in which each token uses `K` of `E` experts.

    A token's result is the sum over `k` of `weights[k] · down[e] @ activation(gate_up[e] @ x)`,
    where `e = ids[k]`. No token is dropped, and experts that no token chose are never read.

    Args:
      x: `[..., W]`.
      gate_up: `[E, 2F, W]`, dense or quantised, with the gate's rows first.
      down: `[E, W, F]`, dense or quantised.
      ids: `[..., K]`. An id of −1 adds nothing, and any other that is out of range gives NaN.
      weights: `[..., K]`. `route` gives these and the ids.
      activation: "swiglu", "geglu" or a `SwiGLU`.
      gate_up_bias: `[E, 2F]`, added before the activation.
      down_bias: `[E, W]`, added to an expert's result before its weight multiplies it.
      residual: like `x`, and added last.
      shards: as in `swiglu`, for the rows of `gate_up`. It lets devices split `F`.
      allow_int8: as in `linear`. Only the CPU rounds to int8 here.
      exact: a token's result is the same to the bit among any others, whichever experts they use.

    Returns:
      An array like `x`, differentiable in every float argument.

    >>> x, router_logits = jnp.ones((5, 8)), jnp.zeros((5, 4))  # 5 tokens; 4 experts of width 16
    >>> weights, ids = jk.route(router_logits, 2)
    >>> jk.experts(x, jnp.ones((4, 2 * 16, 8)), jnp.ones((4, 8, 16)), ids, weights).shape
    (5, 8)
    """
    check = Checker("experts")
    x = check.floats("x", x, min_rank=1)
    (count, rows, width), first = _stack(check, "gate_up", gate_up, gate_up_bias, allow_int8)
    shape, second = _stack(check, "down", down, down_bias, allow_int8)
    halves = 2 * check.integer("shards", shards)
    fits = count > 0 and width == x.shape[-1] and rows % halves == 0
    expected = f"be [E, 2F, {x.shape[-1]}], with E at least 1 and 2F divisible by {halves}"
    check.that(fits, "gate_up", expected, f"shape {(count, rows, width)}")
    wanted = (count, width, rows // 2)
    check.that(shape == wanted, "down", f"have shape {wanted}", shape)
    ids, weights = check.indices("ids", ids), check.floats("weights", weights)
    fits = ids.ndim == x.ndim and ids.shape[:-1] == x.shape[:-1]
    check.that(fits, "ids", f"be [..., K] for tokens of shape {x.shape[:-1]}", f"shape {ids.shape}")
    check.shape("weights", weights, ids.shape)
    residual = None if residual is None else check.matching("residual", residual, x)

    arrays = [value for value in (first | second).values() if isinstance(value, jax.Array)]
    exactness = checked_exact(check, exact, implementation, x.dtype)
    if exactness["exact"]:
        if shards > 1:
            refuse(check, "tensor parallelism, and shards is not 1")
        for array in arrays:
            refuse_split(check, "the experts", array, 0)
    splits_experts = not exactness["exact"] and any(may_be_split(array, 0) for array in arrays)
    may_sum = splits_experts or shards > 1
    # Partial sums cross devices unrounded.
    summed = wide_dtype(x.dtype) if may_sum else x.dtype
    y, _ = EXPERTS(
        x=x,
        ids=ids,
        weights=weights,
        residual=None if may_sum else residual,
        **first,
        **second,
        numbers=jnp.arange(count, dtype=jnp.int32) if splits_experts else None,
        experts=count,
        width=rows // 2,
        half=max(rows // halves, 1),
        activation=coefficients(check, activation),
        dtype=summed.name,
        keeps_halves=False,
        **exactness,
    )
    return (y + residual.astype(summed) if may_sum and residual is not None else y).astype(x.dtype)
