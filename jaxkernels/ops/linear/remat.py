"""A policy for `jax.checkpoint` that knows our products."""

from typing import Any

import jax

_PRODUCTS = ("jaxkernels_linear", "jaxkernels_linear_fused")


def dots_saveable(primitive: Any, *avals: Any, **parameters: Any) -> bool:
    """A policy for `jax.checkpoint` that saves the results of matrix products, `linear`'s included.

    JAX's own `dots_saveable` does not know that `linear` is a product, and would compute it again
    in the backward pass. Pass this as the `policy` of `jax.checkpoint`, or as a model's `remat`.

    >>> layer = jax.checkpoint(lambda x, w: jnp.tanh(jk.linear(x, w)), policy=jk.dots_saveable)
    >>> layer(jnp.ones((2, 8)), jnp.ones((4, 8))).shape
    (2, 4)
    """
    return primitive.name in _PRODUCTS or jax.checkpoint_policies.dots_saveable(
        primitive, *avals, **parameters
    )
