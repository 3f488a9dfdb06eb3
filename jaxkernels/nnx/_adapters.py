"""Low-rank adapters with a scale, and adapters on the parts of a packed projection."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkernels as jk
from jaxkernels.blocks._projection import pack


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
        updates = {name: update(lora, x) for name, lora in self.adapters.items()}
        zero = jnp.zeros_like(next(iter(updates.values()))[..., :1])
        parts = [updates.get(name, jnp.repeat(zero, rows, -1)) for name, rows in self.parts]
        return y + pack(parts, self.base_module.shards)


def scale_of(lora: Any) -> float:
    return getattr(lora, "scale", 1.0)


def update(lora: Any, x: jax.Array) -> jax.Array:
    factors = (lora.lora_a.get_value(), lora.lora_b.get_value())
    x, a, b = lora.promote_dtype((x, *factors), dtype=lora.dtype)
    # On an Explicit mesh, `x @ a` refuses to sum over a split axis.
    is_split = jax.typeof(x).sharding.spec[-1] is not None
    narrow = jk.linear(x, a, transposed=True, implementation="reference") if is_split else x @ a
    return (narrow if scale_of(lora) == 1 else narrow * scale_of(lora)) @ b


def adapted(lora: Any, x: jax.Array, **options: Any) -> jax.Array:
    """What `nnx.LoRA` computes, on any mesh."""
    y = update(lora, x)
    return y if lora.base_module is None else y + lora.base_module(x, **options)
