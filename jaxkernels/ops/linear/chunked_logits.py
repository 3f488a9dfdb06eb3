"""The ops behind the loss, which form the logits for one chunk of tokens at a time.

The vocabulary is cut into equal parts, each with a softmax of its own, so that devices can split
it. Targets and results have a last axis with an entry for each part; temperatures have one entry.
Throughout, a `backend` of None means the reference.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._core import Backward, Op, Shaped, like
from jaxkernels._core.sharding.explicit import varying_as
from jaxkernels.ops import logprobs
from jaxkernels.ops.linear import fused_logits, product
from jaxkernels.ops.linear.weights import product_axes, weight_shape
from jaxkernels.ops.logprobs import COTANGENTS, LOGPROBS, LOGPROBS_BACKWARD, RESULTS
from jaxkernels.reference import logprobs as reference
from jaxkernels.reference.precision import wide_dtype

# A chunk's logits and their gradient take six bytes each. Every chunk reads the whole weight and
# adds to the whole of its gradient, so a GPU wants large ones.
_CPU_LOGITS, _GPU_LOGITS = 2**26, 160_000_000
_FUSED_LOGITS = 468_000_000  # which take a little over two bytes each
_MOST_TOKENS = 4096  # More would be no faster.
_FLOAT16_SCALE = 2.0**9  # for the largest cotangent, which leaves room for z_loss and the entropy

Arrays = dict[str, Any]


def _shapes(x: Shaped, targets: Shaped, **_: Any) -> dict[str, Any]:
    return dict.fromkeys(RESULTS, like(targets, dtype=wide_dtype(x.dtype)))


def _backward_shapes(wrt: tuple[str, ...], ahead: bool = False, **arguments: Any) -> Any:
    """Gradients that are formed ahead of their cotangent keep the range of float32."""
    x = arguments["x"]
    dtypes = {"x": product.product_dtype(x), "weight": wide_dtype(x.dtype)} if ahead else {}
    gradients = {f"{name}_grad": like(arguments[name], dtype=dtypes.get(name)) for name in wrt}
    return gradients | (_shapes(**arguments) if ahead else {})


def _in_chunks(
    backend: str | None,
    is_fused: bool,
    vocabulary: int,
    step: Callable[..., Any],
    total: Any,
    tokens: Arrays,
) -> tuple[Any, Any]:
    """Runs `total, results = step(total, **chunk)`, and joins the results. With no back end there
    is one chunk. In `tokens` and in the results, all axes but the last are token axes."""
    shape = tokens["x"].shape[:-1]
    count = math.prod(shape)
    logits = _CPU_LOGITS if backend == "cpu" else _FUSED_LOGITS if is_fused else _GPU_LOGITS
    most = min(max(logits // vocabulary, 1), _MOST_TOKENS)
    alignment = 128 if most >= 128 else 1
    most -= most % alignment
    is_symbolic = jax.export.is_symbolic_dim(count)
    if backend is None or (not is_symbolic and count <= most):
        return step(total, **tokens)

    chunks = -(-count // most)
    size = jax.core.min_dim(count, most) if is_symbolic else -(-count // chunks)
    size += 0 if is_symbolic else -size % alignment
    flat = jax.tree.map(lambda array: array.reshape(count, array.shape[-1]), tokens)

    def chunk_at(start: Any) -> Arrays:
        return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), flat)

    def body(done: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The last chunk overlaps the one before it. Its cotangents are zeroed there, so that no
        # token counts twice, and it goes first, so that its results there are overwritten.
        first = (chunks - 1 - done) * size
        start = jnp.minimum(first, count - size)
        chunk, is_own = chunk_at(start), (start + jnp.arange(size) >= first)[:, None]
        for name in chunk.keys() & COTANGENTS:
            chunk[name] = None if chunk[name] is None else jnp.where(is_own, chunk[name], 0)
        total, results = step(carry[0], **chunk)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return total, jax.tree.map(write, carry[1], results)

    blanks = jax.tree.map(
        lambda result: jnp.zeros((count, result.shape[-1]), result.dtype),
        jax.eval_shape(lambda: step(total, **chunk_at(0))[1]),
    )
    total, results = lax.fori_loop(0, chunks, body, varying_as(tokens["x"], (total, blanks)))
    return total, jax.tree.map(lambda result: result.reshape(*shape, result.shape[-1]), results)


def _without_ignored(x: jax.Array, targets: jax.Array, skips_ignored: bool) -> jax.Array:
    """Whatever an ignored token holds, it must not reach the weight's gradient."""
    return jnp.where(targets < 0, 0, x) if skips_ignored else x


def _logits(backend: str | None, x: jax.Array, targets: jax.Array, weight: Arrays) -> jax.Array:
    """`[..., parts, V / parts]`."""
    multiply = product.plain_reference if backend is None else partial(product.lower, backend)
    z = multiply(x=x, bias=None, width=x.shape[-1], dtype=wide_dtype(x.dtype).name, **weight)
    return z.reshape(*targets.shape, z.shape[-1] // targets.shape[-1])


def _by_part(chunk: Arrays) -> Arrays:
    """Gives every part of the vocabulary its token's temperature."""
    return jax.tree.map(lambda array: jnp.broadcast_to(array, chunk["targets"].shape), chunk)


def _as_multiplied(backend: str | None, x: jax.Array, weight: Arrays) -> Arrays:
    """A GPU narrows a float32 weight once, here, and not once for each chunk."""
    if backend in (None, "cpu") or weight["qtype"]:
        return weight
    return weight | {"weight": product.narrowed(weight["weight"], x)}


def _forward(
    backend: str | None,
    x: jax.Array,
    targets: jax.Array,
    temperature: jax.Array | None,
    softcap: float | None,
    skips_ignored: bool,
    **weight: Any,
) -> tuple[jax.Array, ...]:
    measure = reference.logprobs if backend is None else partial(LOGPROBS.call_kernel, backend)
    weight = _as_multiplied(backend, x, weight)
    is_fused = fused_logits.suits(backend, x, targets, weight)

    def step(_: None, x: jax.Array, **chunk: Any) -> Any:
        x = _without_ignored(x, chunk["targets"], skips_ignored)
        if is_fused:
            results = fused_logits.logprobs(x, weight, softcap, **chunk)
            return None, tuple(results[name] for name in RESULTS)
        logits = _logits(backend, x, chunk["targets"], weight)
        return None, measure(logits=logits, softcap=softcap, **_by_part(chunk))

    tokens = {"x": x, "targets": targets, "temperature": temperature}
    return _in_chunks(backend, is_fused, weight_shape(**weight)[0], step, None, tokens)[1]


def _float16_scale(tokens: Arrays) -> jax.Array:
    """A power of two that lifts the gradients of the logits out of float16's subnormal range."""
    sizes = sum(jnp.abs(tokens[name]) for name in COTANGENTS if tokens[name] is not None)
    sizes = sizes if tokens["temperature"] is None else sizes / tokens["temperature"]
    largest = jnp.max(sizes, initial=1e-30, where=jnp.isfinite(sizes))
    return jnp.ldexp(jnp.float32(_FLOAT16_SCALE), -jnp.frexp(largest)[1])


def _backward(
    backend: str | None,
    wrt: tuple[str, ...],
    softcap: float | None,
    skips_ignored: bool,
    ahead: bool = False,
    z_loss: float | None = None,
    exact: bool | None = None,
    **weight: Any,
) -> tuple[jax.Array | None, ...]:
    """With `ahead` this runs in place of the forward pass and gives its results too, so that the
    logits are formed only once. `exact` is dropped, since it promises nothing about gradients.
    """
    shapes = _backward_shapes(wrt, ahead, **weight)
    tokens = {name: weight.pop(name) for name in ("x", "targets", "temperature", *COTANGENTS)}
    dtype, wide = tokens["x"].dtype, wide_dtype(tokens["x"].dtype)
    weight = _as_multiplied(backend, tokens["x"], weight)
    if backend in (None, "cpu"):  # which would only widen it again
        dtype = wide
    scale: Any = _float16_scale(tokens) if dtype == jnp.float16 else None
    kernel = partial(LOGPROBS_BACKWARD.call_kernel, backend) if backend else logprobs.gradients

    def unscaled(gradient: jax.Array, name: str) -> jax.Array:
        return (gradient if scale is None else gradient / scale).astype(shapes[name].dtype)

    is_fused = fused_logits.suits(backend, tokens["x"], tokens["targets"], weight)
    is_fused &= tokens["entropy_grad"] is None and "temperature" not in wrt

    def from_logits(x: jax.Array, **chunk: Any) -> Arrays:
        logits = _logits(backend, x, chunk["targets"], weight)
        for name in COTANGENTS if scale is not None else ():
            chunk[name] = jax.tree.map(lambda cotangent: cotangent * scale, chunk[name])
        options = {"softcap": softcap, "z_loss": z_loss, "dtype": dtype.name}
        values = kernel(logits=logits, **options, **_by_part(chunk))
        found = dict(zip(LOGPROBS_BACKWARD.results, values, strict=True))
        whole = (*x.shape[:-1], math.prod(logits.shape[-2:]))
        return found | {"logits_grad": found["logits_grad"].reshape(whole)}

    def step(total: Any, x: jax.Array, **chunk: Any) -> Any:
        x = _without_ignored(x, chunk["targets"], skips_ignored)
        if is_fused:
            found = fused_logits.logprobs(x, weight, softcap, z_loss, has_gradient=True, **chunk)
        else:
            found = from_logits(x, **chunk)
        z_grad, factors = found["logits_grad"], found.get("factors", 1)
        results = {name: found[name] for name in RESULTS} if ahead else {}
        if "temperature" in wrt:
            summed = found["temperature_grad"].sum(-1, keepdims=True)
            results["temperature_grad"] = unscaled(summed, "temperature_grad")
        if "x" in wrt:
            x_grad = product.x_gradient(backend, z_grad, x, wide, **weight) * factors
            results["x_grad"] = unscaled(x_grad, "x_grad")
        if "weight" in wrt:
            scaled = (x * factors).astype(x.dtype)
            total += product.weight_gradient(backend, z_grad, scaled, wide, by_columns)
        return total, results

    # On a CPU, the product that gives `[in, out]` is the faster.
    by_columns, shape = weight["transposed"] or backend == "cpu", weight_shape(**weight)
    zeros = jnp.zeros(shape[::-1] if by_columns else shape, wide) if "weight" in wrt else None
    total, results = _in_chunks(backend, is_fused, shape[0], step, zeros, tokens)
    if "weight" in wrt:
        total = total.T if by_columns and not weight["transposed"] else total
        results["weight_grad"] = unscaled(total, "weight_grad")
    return tuple(results.get(name) for name in BACKWARD.results)


_WEIGHT = product_axes("N", "_")
_OPERANDS = {"x": "... _", **_WEIGHT, "targets": "... N", "temperature": "... _"}
_RESULTS = dict.fromkeys(RESULTS, "... N")

BACKWARD = Op(
    "linear_logprobs_backward",
    operands=_OPERANDS | dict.fromkeys(COTANGENTS, "... N"),
    results={
        "x_grad": "... _ | N",
        "weight_grad": lambda **options: _WEIGHT["weight"](**options) + " | ...",
        "temperature_grad": "... _ | N",
        **_RESULTS,
    },
    shapes=_backward_shapes,
    reference=partial(_backward, None),
    lower=_backward,
)

FORWARD = Op(
    "linear_logprobs",
    operands=_OPERANDS,
    results=_RESULTS,
    shapes=_shapes,
    reference=partial(_forward, None),
    backward=Backward(
        BACKWARD, {name: f"{name}_grad" for name in ("x", "weight", "temperature")}, COTANGENTS
    ),
    lower=_forward,
)
