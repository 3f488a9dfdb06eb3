"""A GPU's product that turns logits into log-probabilities before they reach memory."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import Shaped, call_handler, like
from jaxkernels.ops.linear.product import has_fast_gemm
from jaxkernels.ops.linear.weights import weight_shape
from jaxkernels.ops.logprobs import RESULTS, gpu_scratch
from jaxkernels.reference.precision import widen


def suits(backend: str | None, x: Shaped, targets: Shaped, weight: dict[str, Any]) -> bool:
    """For a dense bfloat16 weight, of whose vocabulary this device has one part."""
    dense = weight["weight"]
    if backend in (None, "cpu") or dense is None or targets.shape[-1] != 1 or 0 in x.shape:
        return False
    return x.dtype == dense.dtype == jnp.bfloat16 and has_fast_gemm()


def logprobs(
    x: jax.Array,
    weight: dict[str, Any],
    softcap: float | None,
    z_loss: float | None = None,
    has_gradient: bool = False,
    **tokens: Any,
) -> dict[str, jax.Array]:
    """The results of `LOGPROBS`. With `has_gradient`, the logits' is `factors · logits_grad`."""
    dense, transposed, targets = weight["weight"], bool(weight["transposed"]), tokens["targets"]
    vocabulary, each_row = weight_shape(**weight)[0], like(targets, dtype=jnp.float32)
    results: dict[str, Any] = dict.fromkeys(RESULTS, each_row)
    results["scratch"] = gpu_scratch(targets, vocabulary)
    if has_gradient:
        rows = jnp.take(dense.T if transposed else dense, targets[..., 0], 0, mode="clip")
        tokens["guesses"] = (widen(x) * widen(rows)).sum(-1)
        results.update(factors=each_row, logits_grad=like(x, shape=(*x.shape[:-1], vocabulary)))
    options = {"transposed": transposed, "softcap": softcap, "z_loss": z_loss}
    return call_handler("head_logprobs", {"x": x, "weight": dense, **tokens}, results, **options)
