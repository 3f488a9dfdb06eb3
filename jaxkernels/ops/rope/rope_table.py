"""Tables of cosines and sines, with the scalings of Hugging Face configurations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker

_check = Checker("rope_table")
_ORIGINAL = "original_max_position_embeddings"
Frequencies = Any  # float64 on the host, or traced
Scaled = tuple[Frequencies, float]  # with the factor on cosines and sines


def _per_pair(name: str, values: Any, pairs: int) -> Frequencies:
    array: Frequencies
    if isinstance(values, jax.core.Tracer):
        array = values.astype(jax.dtypes.canonicalize_dtype(np.float64))
    else:
        array = np.asarray(values, np.float64)
    _check.shape(name, array, (pairs,))
    return array


@dataclass(frozen=True)
class _Scaling:
    """A scaling dict. Each public method is one `rope_type`, and scales the frequencies `f`."""

    entries: Mapping[str, Any]
    base: float
    length: int

    def _get(self, key: str, default: float | None = None) -> float:
        if self.entries.get(key) is not None:
            return _check.positive(f"scaling[{key!r}]", self.entries[key])
        if default is None:
            _check.fail("scaling", f"have {key!r}", dict(self.entries))
        return default

    def default(self, f: Frequencies) -> Scaled:
        return f, 1.0

    def linear(self, f: Frequencies) -> Scaled:
        return f / self._get("factor"), 1.0

    def dynamic(self, f: Frequencies) -> Scaled:
        # The base grows by stretch^(R / (R − 2)), so the lowest frequency falls by `stretch`.
        stretch = 1 + self._get("factor") * max(self.length / self._get(_ORIGINAL) - 1, 0)
        return f / stretch ** np.linspace(0, 1, len(f)), 1.0

    def llama3(self, f: Frequencies) -> Scaled:
        low, high = self._get("low_freq_factor"), self._get("high_freq_factor")
        turns = f * self._get(_ORIGINAL) / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clip(0, 1) if high != low else turns >= high
        return f * (kept + (1 - kept) / self._get("factor")), 1.0

    def yarn(self, f: Frequencies) -> Scaled:
        original = self._get(_ORIGINAL)
        factor = self._get("factor", self.length / original)

        def pair_with(turns: float) -> float:
            return len(f) * math.log(original / (2 * math.pi * turns), self.base)

        low, high = pair_with(self._get("beta_fast", 32)), pair_with(self._get("beta_slow", 1))
        if self.entries.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(f) - 1)
        scaled = np.clip((np.arange(len(f)) - low) / (high - low or 0.001), 0, 1)

        def magnitude(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        attention = magnitude(1)
        if self.entries.get("mscale") and self.entries.get("mscale_all_dim"):
            attention = magnitude(self._get("mscale")) / magnitude(self._get("mscale_all_dim"))
        attention = self._get("attention_factor", attention) * self._get("attn_factor", 1.0)
        return f * (1 - scaled + scaled / factor), attention

    def longrope(self, f: Frequencies) -> Scaled:
        original = self._get(_ORIGINAL)
        key = "long_factor" if self.length > original else "short_factor"
        _check.that(key in self.entries, "scaling", f"have {key!r}", dict(self.entries))
        factor = self._get("factor", self.length / original)
        attention = math.sqrt(1 + math.log(max(factor, 1), original))
        divisors = _per_pair(f"scaling[{key!r}]", self.entries[key], len(f))
        return f / divisors, self._get("attention_factor", attention)


_KINDS: dict[str, Callable[[_Scaling, Frequencies], Scaled]] = {
    "default": _Scaling.default,
    "mrope": _Scaling.default,
    "linear": _Scaling.linear,
    "dynamic": _Scaling.dynamic,
    "yarn": _Scaling.yarn,
    "llama3": _Scaling.llama3,
    "longrope": _Scaling.longrope,
}


def _traced_waves(length: int, f: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`cos(p·f)` and `sin(p·f)` with no rounding of `p·f`, though there may be no float64.

    `p` and `f` are each cut into two halves of 12 bits. The four products are exact in float32, and
    the turn by their sum is the product of their turns.
    """
    high = jax.lax.stop_gradient(jax.lax.reduce_precision(f, exponent_bits=8, mantissa_bits=11))

    def turns(positions: np.ndarray) -> jax.Array:
        angles = [positions.astype(f.dtype)[:, None] * part[None] for part in (high, f - high)]
        first, second = (jax.lax.complex(jnp.cos(a), jnp.sin(a)) for a in angles)
        return first * second

    coarse, fine = turns(np.arange(0, length, 2**12)), turns(np.arange(min(length, 2**12)))
    table = (coarse[:, None] * fine[None]).reshape(-1, len(f))[:length]
    return table.real, table.imag


def rope_table(
    rotary_dim: int,
    max_positions: int,
    *,
    base: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    frequencies: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Makes the table of cosines and sines that `rope` and the ops like it take.

    Args:
      rotary_dim: `R`, how many elements of a head are rotated. It is usually the head size.
      max_positions: `P`. Positions must be less than this.
      base: gives the frequencies, `f[j] = base^(−2j/R)`. A `rope_theta` in `scaling` takes its
        place.
      scaling: a Hugging Face `rope_scaling` or `rope_parameters` dict. `dynamic` and `longrope`
        choose their frequencies once, for the length `max_positions`.
      frequencies: `[R/2]`, to use as `f`. They may be traced, and then have derivatives.

    Returns:
      `[P, R]`, whose row `p` is `cos(p·f)` and then `sin(p·f)`, computed in float64.

    >>> table = jk.rope_table(4, 1024, base=1e6)
    >>> print(table.shape, table[0])
    (1024, 4) [1. 1. 0. 0.]
    """
    pairs, odd = divmod(_check.integer("rotary_dim", rotary_dim), 2)
    _check.that(not odd, "rotary_dim", "be even", rotary_dim)
    length = _check.integer("max_positions", max_positions)
    dtype = _check.float_dtype("dtype", dtype)
    entries = {} if scaling is None else scaling
    if not isinstance(entries, Mapping):
        _check.fail("scaling", "be a dict or None", repr(scaling), TypeError)
    kind = entries.get("rope_type") or entries.get("type")
    if kind is None:
        is_plain = "factor" not in entries and not any(
            isinstance(v, Mapping) for v in entries.values()
        )
        _check.that(is_plain, "scaling", "have a 'rope_type'", dict(entries))
    scale = _KINDS[_check.choice("scaling['rope_type']", kind or "default", tuple(_KINDS))]

    theta = entries.get("rope_theta")
    base = (
        _check.positive("base", base)
        if theta is None
        else _check.positive("scaling['rope_theta']", theta)
    )
    if frequencies is None:
        frequencies = base ** (-np.arange(pairs) / pairs)
    f, factor = scale(_Scaling(entries, base, length), _per_pair("frequencies", frequencies, pairs))
    if isinstance(f, jax.Array):
        return (factor * jnp.concatenate(_traced_waves(length, f), axis=1)).astype(dtype)
    angles = np.outer(np.arange(length), f)
    halves = [(factor * wave(angles)).astype(dtype) for wave in (np.cos, np.sin)]
    return jnp.asarray(np.concatenate(halves, axis=1), dtype)
