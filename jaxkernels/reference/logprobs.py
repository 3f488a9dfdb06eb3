"""What the loss needs from a row of logits."""

import jax
import jax.numpy as jnp


def logprobs(
    logits: jax.Array, targets: jax.Array, temperature: jax.Array | None, softcap: float | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The target's log-probability, the log-sum-exp and the entropy."""
    z = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    if temperature is not None:
        z /= jnp.where(temperature > 0, temperature, jnp.nan)[..., None]
    every = jax.nn.log_softmax(z)
    # A target past the end picks the last column, so that its NaN reaches the gradient too.
    is_target = jnp.arange(z.shape[-1]) == jnp.minimum(targets, z.shape[-1] - 1)[..., None]
    chosen = jnp.where(is_target, every, 0).sum(-1)
    chosen *= jnp.where(targets < z.shape[-1], 1, jnp.nan)
    entropy = -(jnp.exp(every) * jnp.maximum(every, -1e4)).sum(-1)
    return chosen, jax.nn.logsumexp(z, -1), entropy
