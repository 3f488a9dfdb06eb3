"""A policy for `jax.checkpoint` that knows our products."""

from typing import Any

import jax

_PRODUCTS = ("jaxkernels_linear", "jaxkernels_linear_fused")


def dots_saveable(primitive: Any, *avals: Any, **parameters: Any) -> bool:
    """`jax.checkpoint_policies.dots_saveable`, but it also saves the results of `linear`.

    Pass it as the `policy` of `jax.checkpoint`, or as `remat`.
    """
    return primitive.name in _PRODUCTS or jax.checkpoint_policies.dots_saveable(
        primitive, *avals, **parameters
    )
