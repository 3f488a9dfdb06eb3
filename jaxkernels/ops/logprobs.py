"""Log-probabilities from logits that are at hand: a sampler's, or one chunk of the loss's."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import CONSTANTS, Implementation, Op, Shaped, like
from jaxkernels.reference import logprobs as reference

RESULTS = ("logprob", "lse", "entropy")
COTANGENTS = tuple(f"{name}_grad" for name in RESULTS)
_OPERANDS = {"logits": "... _", "targets": "...", "temperature": "..."}


def _shapes(logits: Shaped, **_: Any) -> dict[str, Shaped]:
    return dict.fromkeys(RESULTS, like(logits, shape=logits.shape[:-1]))


def _backward_shapes(logits: Shaped, temperature: Shaped | None, dtype: str, **_: Any) -> Any:
    gradients = {"logits_grad": like(logits, dtype=dtype), "temperature_grad": temperature}
    return _shapes(logits) | gradients


def gpu_scratch(targets: Shaped, vocabulary: int) -> Shaped:
    """For the sums over each part of each row."""
    parts = -(-vocabulary // CONSTANTS["head_part_columns"])
    return jax.ShapeDtypeStruct((math.prod(targets.shape) * (4 * parts + 2) + 1,), jnp.float32)


def _scratch(backend: str, logits: Shaped, targets: Shaped, **_: Any) -> dict[str, Shaped]:
    return {} if backend == "cpu" else {"scratch": gpu_scratch(targets, logits.shape[-1])}


def gradients(
    logits: jax.Array,
    targets: jax.Array,
    temperature: jax.Array | None,
    softcap: float | None,
    z_loss: float | None,
    dtype: str,
    **cotangents: Any,
) -> tuple[Any, ...]:
    """The three results, then the gradients of the logits and the temperature.

    With `z_loss`, the cotangent of `−logprob` is also that of `z_loss · lse²`.
    """
    results, pull_back = jax.vjp(
        lambda z, t: reference.logprobs(z, targets, t, softcap), logits, temperature
    )
    zeros = jnp.zeros_like(results[0])
    given = [zeros if cotangents[name] is None else cotangents[name] for name in COTANGENTS]
    if z_loss:
        given[1] -= jnp.where(targets < 0, 0, 2 * z_loss * results[1] * given[0])
    logits_grad, temperature_grad = pull_back(tuple(given))
    return *results, logits_grad.astype(dtype), temperature_grad


LOGPROBS = Op(
    "logprobs",
    operands=_OPERANDS,
    results=dict.fromkeys(RESULTS, "..."),
    shapes=_shapes,
    reference=reference.logprobs,
    scratch=_scratch,
)

LOGPROBS_BACKWARD = Op(
    "logprobs_backward",
    operands=_OPERANDS | dict.fromkeys(COTANGENTS, "..."),
    results=dict.fromkeys(RESULTS, "...") | {"logits_grad": "... _", "temperature_grad": "..."},
    shapes=_backward_shapes,
    reference=gradients,
)


def logprobs_of(
    logits: jax.Array,
    ids: jax.Array,
    temperature: jax.Array | None,
    softcap: float | None,
    implementation: Implementation,
) -> jax.Array:
    """What `linear_logprobs` gives, from the float32 logits of its product."""
    arguments = dict(logits=logits, targets=ids, temperature=temperature, softcap=softcap)
    return LOGPROBS(**arguments, implementation=implementation)[0]
