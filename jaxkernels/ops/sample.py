"""Draws tokens from logits."""

import math
import numbers
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.ops.argmax import argmax, choices
from jaxkernels.reference import sample as reference

# Each option's value when it is off, and its largest value.
_OPTIONS = {"temperature": (1, math.inf), "top_k": (0, math.inf), "top_p": (1, 1), "min_p": (0, 1)}


def _scratch(backend: str, logits: Shaped, **_: Any) -> Any:
    """On a GPU, a wide row's histograms, then room to list some of its tokens."""
    rows, width = math.prod(logits.shape[:-1]), logits.shape[-1]
    if backend == "cpu" or width <= 4096:
        return {}
    listed = 128 + width // 16
    size = CONSTANTS["sample_workspace_bytes"] + listed * CONSTANTS["sample_listed_bytes"]
    return {"scratch": jax.ShapeDtypeStruct((rows, size), jnp.uint8)}


_SAMPLE = Op(
    "sample",
    operands={"logits": "... _", "bits": "...", **dict.fromkeys(_OPTIONS, "...")},
    results={"ids": "..."},
    shapes=lambda logits, **_: {"ids": like(logits, shape=logits.shape[:-1], dtype=jnp.int32)},
    reference=reference.sample,
    scratch=_scratch,
)


def _random_bits(check: Checker, key: Any, tokens: tuple[int, ...]) -> jax.Array:
    key = check.array("key", key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(key)
        except TypeError:
            check.fail("key", "come from jax.random.key", jax.typeof(key), TypeError)
    if key.shape == ():
        return jax.random.bits(key, tokens, jnp.uint32)
    check.that(key.shape == tokens, "key", f"be one key, or have shape {tokens}", key.shape)
    draw: Any = partial(jax.random.bits, dtype=jnp.uint32)
    for _ in tokens:
        draw = jax.vmap(draw)
    return draw(key)


def _for_each_row(check: Checker, name: str, value: Any, tokens: tuple[int, ...]) -> jax.Array:
    if name == "top_k":
        return check.broadcast(name, check.indices(name, value), tokens)
    return jax.lax.stop_gradient(check.reals(name, value, jnp.float32, tokens))


def checked_option(check: Checker, name: str, value: Any) -> float:
    """One of the sampling options, given as a Python number."""
    if name == "top_k":
        return min(check.integer(name, value, minimum=0), 2**31 - 1)
    number, largest = check.number(name, value, minimum=0), _OPTIONS[name][1]
    check.that(number <= largest, name, f"be at most {largest}", value)
    return number


def sample_by_bits(
    bits: jax.Array, logits: jax.Array, implementation: Implementation, **options: Any
) -> jax.Array:
    """`sample`, from each row's random number."""
    check, tokens = Checker("sample"), logits.shape[:-1]
    options = {name: _for_each_row(check, name, value, tokens) for name, value in options.items()}
    return _SAMPLE(logits=logits, bits=bits, **options, implementation=implementation)


@public(traced=tuple(_OPTIONS))
def _sample(
    key: Any, logits: ArrayLike, *, greedy: bool, implementation: Implementation, **options: Any
) -> jax.Array:
    check = Checker("sample")
    logits = choices(check, "logits", logits)
    bits = _random_bits(check, key, logits.shape[:-1])
    ids = sample_by_bits(bits, logits, implementation, **options)
    return argmax(logits, implementation=implementation) if greedy else ids


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    implementation: Implementation = None,
) -> jax.Array:
    """Draws a token from each row of logits, without sorting them.

    The four options apply in the order below. Each is a scalar or has a value for each row,
    `[...]`, and may be traced. One that is out of range raises if it is a Python number, and is
    clamped if it is an array. Tokens tied with the last one kept are kept too.

    Args:
      key: one JAX key, or one for each row, `[...]`.
      logits: `[..., V]`.
      temperature: divides the logits.
      top_k: keeps only this many of the most likely tokens. 0 keeps all.
      top_p: keeps the fewest most likely tokens whose renormalised probability reaches this.
      min_p: drops tokens whose probability is less than this fraction of the highest.

    Returns:
      int32 ids, `[...]`. `temperature=0`, `top_k=1` and rows with NaN or +inf give `argmax`.

    >>> logits = jnp.array([[0.0, 9.0, 1.0], [9.0, 0.0, 1.0]])
    >>> print(jk.sample(jax.random.key(0), logits, temperature=0.8, top_p=0.9))
    [1 0]
    """
    check = Checker("sample")
    check.implementation(implementation)
    options: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    greedy = False
    for name, (off, _) in _OPTIONS.items():
        value = options[name]
        if not isinstance(value, numbers.Number):
            if not hasattr(value, "shape"):
                check.fail(name, "be a number or an array", repr(value), TypeError)
            continue
        options[name] = number = checked_option(check, name, value)
        greedy |= (name, number) in (("temperature", 0), ("top_k", 1))
        if number == off:
            del options[name]
    return _sample(key, logits, greedy=greedy, implementation=implementation, **options)
