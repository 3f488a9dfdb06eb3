"""Log-probabilities and the cross-entropy of a product's logits, which are never held whole."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, public
from jaxkernels._core.exactness import checked_exact, refuse_split
from jaxkernels._core.gradients_ahead import gradients_ahead
from jaxkernels._core.sharding.explicit_splits import mesh_axes
from jaxkernels.ops.linear import weights
from jaxkernels.ops.linear.chunked_logits import BACKWARD, FORWARD
from jaxkernels.ops.linear.weights import Weight
from jaxkernels.reference.precision import wide_dtype

_MAX_VOCABULARY = 2**30 - 1


def _arguments(
    check: Checker, x: Any, weight: Weight, targets: Any, softcap: Any, transposed: bool
) -> dict[str, Any]:
    x = check.floats("x", x, min_rank=1)
    arguments = weights.product_arguments(check, x, weight, transposed, None)
    rows = weights.weight_shape(**arguments)[0]
    check.that(0 < rows <= _MAX_VOCABULARY, "weight", f"have 1 to {_MAX_VOCABULARY} outputs", rows)
    targets = check.indices("targets", targets)
    check.shape("targets", targets, x.shape[:-1])
    softcap = None if softcap is None else check.positive("softcap", softcap)
    return arguments | {"x": weights.padded(x, weight), "targets": targets, "softcap": softcap}


def _for_each_token(check: Checker, name: str, value: Any, x: jax.Array) -> jax.Array:
    return check.reals(name, value, wide_dtype(x.dtype), x.shape[:-1])


def _vocabulary_parts(x: jax.Array, transposed: bool | None, **weight: Any) -> int:
    """Enough parts for any way in which devices may split the vocabulary."""
    matrix, axis = weights.matrix_of(**weight), 1 if transposed else 0
    sharding, tokens = jax.typeof(matrix).sharding, jax.typeof(x).sharding.spec.partitions
    names = {*mesh_axes(sharding.spec.partitions[axis]), *sharding.mesh.auto_axes}
    names.difference_update(*map(mesh_axes, tokens))
    return math.gcd(matrix.shape[axis], math.prod(sharding.mesh.shape[name] for name in names))


def _token_results(
    x: jax.Array, targets: jax.Array, temperature: Any, skips_ignored: bool, **rest: Any
) -> tuple[jax.Array, ...]:
    """Each token's log-probability, log-sum-exp and entropy."""
    parts = 1 if rest.get("exact") else _vocabulary_parts(x, **rest)
    targets = targets[..., None]
    temperature = None if temperature is None else temperature[..., None]
    if parts == 1:
        results = FORWARD(
            x=x, targets=targets, temperature=temperature, skips_ignored=skips_ignored, **rest
        )
        return tuple(result[..., 0] for result in results)

    size, part_ids = weights.weight_shape(**rest)[0] // parts, jnp.arange(parts, dtype=jnp.int32)
    is_own = jnp.minimum(targets // size, parts - 1) == part_ids
    logprob, lse, entropy = FORWARD(
        x=jnp.where(targets < 0, 0, x) if skips_ignored else x,
        targets=jnp.where(is_own, targets - part_ids * size, -1),
        temperature=temperature,
        skips_ignored=False,
        **rest,
    )
    log_shares = jax.nn.log_softmax(lse)  # of the whole probability, for each part
    return (
        (logprob + log_shares * is_own).sum(-1),
        jax.nn.logsumexp(lse, -1),
        (jnp.exp(log_shares) * (entropy - log_shares)).sum(-1),
    )


@public(traced=("temperature",))
def _linear_logprobs(
    x: ArrayLike,
    weight: Weight,
    targets: ArrayLike,
    *,
    temperature: ArrayLike | None,
    softcap: float | None,
    wanted: tuple[bool, bool],
    transposed: bool,
    exact: bool,
    implementation: Implementation,
) -> Any:
    check = Checker("linear_logprobs")
    arguments = _arguments(check, x, weight, targets, softcap, transposed)
    if temperature is not None:
        temperature = _for_each_token(check, "temperature", temperature, arguments["x"])
    arguments |= checked_exact(check, exact, implementation, arguments["x"].dtype)
    if arguments["exact"]:
        refuse_split(check, "the vocabulary", weights.matrix_of(**arguments), int(transposed))
    logprob, *others = _token_results(
        **arguments, temperature=temperature, skips_ignored=not any(wanted)
    )
    extras = [value for value, is_wanted in zip(others, wanted, strict=True) if is_wanted]
    return (logprob, *extras) if extras else logprob


def linear_logprobs(
    x: ArrayLike,
    weight: Weight,
    targets: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_lse: bool = False,
    return_entropy: bool = False,
    transposed: bool = False,
    exact: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Each target token's log-probability, from hidden states and the weight of the output head.

    That is `log_softmax(z)[target]`, for the logits `z = linear(x, weight)`. They are formed for a
    few tokens at a time, so the `[..., V]` array is never in memory, in either pass.

    Args:
      x: `[..., W]`.
      weight: `[V, W]`, dense or quantised.
      targets: `[...]`. A negative one gives 0 and no gradient, and one of `V` or more gives NaN.
      temperature: divides `z`. It is positive, and may be traced, or one for each token.
      softcap: turns `z` into `softcap · tanh(z / softcap)`, before the temperature.
      return_lse: also return `logsumexp(z)`.
      return_entropy: also return the entropy of `softmax(z)`.
      transposed: `weight` is a dense `[W, V]` array, as Flax stores it.
      exact: a token's results are the same to the bit among any number of others.

    Returns:
      float32 `[...]`, or a tuple of it and the others asked for, in the order above. All are
      differentiable.

    >>> x, weight = jnp.ones((2, 8)), jnp.ones((4, 8))  # 4 tokens, all equally likely
    >>> print(jk.linear_logprobs(x, weight, jnp.array([3, -100])))  # log(1/4); ignored
    [-1.386  0.   ]
    """
    check = Checker("linear_logprobs")
    check.implementation(implementation)
    given: Any = temperature
    if isinstance(temperature, numbers.Number):  # Inside `jit`, its value would be unknown.
        given = None if check.positive("temperature", temperature) == 1 else float(given)
    elif not hasattr(temperature, "shape"):
        check.fail("temperature", "be a number or an array", repr(temperature), TypeError)
    return _linear_logprobs(
        x,
        weight,
        targets,
        temperature=given,
        softcap=softcap,
        wanted=(check.flag("return_lse", return_lse), check.flag("return_entropy", return_entropy)),
        transposed=transposed,
        exact=exact,
        implementation=implementation,
    )


def _losses(logprob: jax.Array, lse: jax.Array, z_loss: float) -> jax.Array:
    return z_loss * lse**2 - logprob if z_loss else -logprob


def _mean(shares: jax.Array, z_loss: float, **arguments: Any) -> jax.Array:
    logprob, lse, _ = _token_results(**arguments, temperature=None, skips_ignored=True)
    return jnp.sum(shares * _losses(logprob, lse, z_loss))


def _mean_and_gradients(
    shares: jax.Array, z_loss: float, targets: jax.Array, wrt: tuple[str, ...], **arguments: Any
) -> tuple[jax.Array, dict[str, jax.Array]]:
    x_grad, weight_grad, _, logprob, lse, _ = BACKWARD(
        targets=targets[..., None],
        logprob_grad=-shares[..., None],
        wrt=tuple(name for name in wrt if name != "shares"),
        z_loss=z_loss or None,
        skips_ignored=True,
        ahead=True,
        **arguments,
    )
    losses = _losses(logprob, lse, z_loss)[..., 0]
    return jnp.sum(shares * losses), {"x": x_grad, "weight": weight_grad, "shares": losses}


@public(traced=("token_weights",))
def linear_cross_entropy(
    x: ArrayLike,
    weight: Weight,
    targets: ArrayLike,
    *,
    token_weights: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    transposed: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The training loss of a language model, from hidden states and the weight of the output head.

    It is the mean of `−linear_logprobs(x, weight, targets)`, and likewise never holds all the
    logits. Its gradient takes one matrix product fewer than that expression's.

    Args:
      x: `[..., W]`.
      weight: `[V, W]`, dense or quantised.
      targets: `[...]`. A token with a negative one, such as −100, has no part in the mean.
      token_weights: `[...]`. The mean is weighted by them.
      softcap: turns the logits `z` into `softcap · tanh(z / softcap)`.
      z_loss: adds `z_loss · logsumexp(z)²` to each token's loss.
      transposed: `weight` is a dense `[W, V]` array, as Flax stores it.

    Returns:
      A float32 scalar. It is 0 if every target is negative, and NaN if one is `V` or more.

    >>> x, weight = jnp.ones((2, 8)), jnp.ones((4, 8))  # 4 tokens, all equally likely
    >>> loss, x_grad = jax.value_and_grad(jk.linear_cross_entropy)(x, weight, jnp.array([3, -100]))
    >>> print(f"{loss:.3f}", x_grad.shape)  # log(4)
    1.386 (2, 8)
    """
    check = Checker("linear_cross_entropy")
    arguments = _arguments(check, x, weight, targets, softcap, transposed)
    given = check.array("token_weights", 1 if token_weights is None else token_weights)
    given = given.astype(jnp.int32) if given.dtype == bool else given
    shares = _for_each_token(check, "token_weights", given, arguments["x"])
    shares = jnp.where(arguments["targets"] < 0, 0, shares)
    total = shares.sum()
    arguments.update(
        shares=shares / jnp.where(total == 0, 1, total),
        z_loss=check.number("z_loss", z_loss),
        implementation=implementation,
    )
    # The forward pass cannot form the gradients if a token's softmax is spread over devices, or if
    # the weight's gradient is to stay an unreduced sum.
    is_reduced = jax.typeof(weights.matrix_of(**arguments)).sharding.spec.reduced
    if _vocabulary_parts(**arguments) > 1 or is_reduced or implementation == "reference":
        return _mean(**arguments)
    return gradients_ahead(_mean, _mean_and_gradients, **arguments)
