"""Low-rank adapters with a scale, and adapters on the parts of a packed projection."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkernels as jk
from jaxkernels._core.exactness import THROUGHOUT
from jaxkernels.blocks._projection import pack
from jaxkernels.reference.precision import widen


class ScaledLoRA(nnx.LoRA):
    """`nnx.LoRA`, with its update multiplied by `scale`."""

    def __init__(self, *sizes: int, scale: float, **options: Any):
        super().__init__(*sizes, **options)
        self.scale = scale

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        return adapted(self, x, **options)


class PackedLoRA(nnx.Module):
    """A packed projection, each of whose `parts`, a name and its rows, may have an adapter."""

    def __init__(self, base_module: Any, parts: tuple[tuple[str, int], ...]):
        self.base_module = base_module
        self.parts = parts
        self.adapters: Any = nnx.Dict()

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.base_module(x)
        if THROUGHOUT.value:
            return _exactly_adapted(x, y, *self._joined(x))
        updates = {name: update(lora, x) for name, lora in self.adapters.items()}
        zero = jnp.zeros_like(next(iter(updates.values()))[..., :1])
        parts = [updates.get(name, jnp.repeat(zero, rows, -1)) for name, rows in self.parts]
        return y + pack(parts, self.base_module.shards)

    def _joined(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The factors of one adapter that does the work of all."""
        firsts, seconds, start = [], [], 0
        for name, rows in self.parts:
            if name in self.adapters:
                a, b = _scaled_factors(self.adapters[name], x)
                firsts.append(a)
                seconds.append(
                    jnp.pad(b, ((0, 0), (start, self.base_module.out_features - start - rows)))
                )
            start += rows
        return jnp.concatenate(firsts, 1), jnp.concatenate(seconds)


def scale_of(lora: Any) -> float:
    return getattr(lora, "scale", 1.0)


def update(lora: Any, x: jax.Array) -> jax.Array:
    factors = (lora.lora_a.get_value(), lora.lora_b.get_value())
    x, a, b = lora.promote_dtype((x, *factors), dtype=lora.dtype)
    # On an Explicit mesh, `x @ a` refuses to sum over a split axis.
    is_split = jax.typeof(x).sharding.spec[-1] is not None
    narrow = jk.linear(x, a, transposed=True, implementation="reference") if is_split else x @ a
    return (narrow if scale_of(lora) == 1 else narrow * scale_of(lora)) @ b


def _scaled_factors(lora: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b = lora.lora_a.get_value(), lora.lora_b.get_value()
    dtype = lora.promote_dtype((x, a, b), dtype=lora.dtype)[0].dtype
    return a.astype(dtype), (widen(b) * scale_of(lora)).astype(dtype)


def _exactly_adapted(x: jax.Array, y: jax.Array | None, a: jax.Array, b: jax.Array) -> jax.Array:
    """`y + x @ a @ b`, with all that depends on `x` in our kernels."""
    narrow = jk.linear(x.astype(a.dtype), a, transposed=True)
    return jk.linear(narrow, b, transposed=True, residual=None if y is None else y.astype(b.dtype))


def adapted(lora: Any, x: jax.Array, **options: Any) -> jax.Array:
    """What `nnx.LoRA` computes, on any mesh."""
    y = None if lora.base_module is None else lora.base_module(x, **options)
    if THROUGHOUT.value:
        return _exactly_adapted(x, y, *_scaled_factors(lora, x))
    return update(lora, x) if y is None else update(lora, x) + y
