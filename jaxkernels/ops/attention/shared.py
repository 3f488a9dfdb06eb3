"""What the attention ops share: their scalar options, results and scratch."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import CONSTANTS, Checker, Shaped, like
from jaxkernels._core.exactness import refuse

_LONGEST_WINDOW = 2**31 - 1
WIDEST_EXACT_HEAD = 256


def score_scale(check: Checker, scale: float | None, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else check.number("scale", scale)


def score_options(
    check: Checker, head_dim: int, scale: float | None, window: int | None, softcap: float | None
) -> dict[str, Any]:
    softcap = None if softcap is None else check.positive("softcap", softcap)
    if window is not None:
        window = min(check.integer("window", window), _LONGEST_WINDOW)
    return {"scale": score_scale(check, scale, head_dim), "window": window, "softcap": softcap}


def check_heads(
    check: Checker, q: Shaped, num_kv_heads: int, head_dim: int, name: str = "q"
) -> None:
    fits = num_kv_heads > 0 and q.shape[-2] % num_kv_heads == 0 and q.shape[-2] > 0
    check.that(fits, name, f"have a multiple of the {num_kv_heads} KV heads", f"shape {q.shape}")
    fits = q.shape[-1] == head_dim and head_dim > 0
    check.that(fits, name, f"have the keys' head size, {head_dim}, above 0", f"shape {q.shape}")


def check_exact_heads(check: Checker, head_dim: int) -> None:
    if head_dim > WIDEST_EXACT_HEAD:
        refuse(check, f"heads larger than {WIDEST_EXACT_HEAD}, and these have {head_dim}")


def out_and_lse(q: Shaped, **_: Any) -> dict[str, Shaped]:
    return {"out": q, "lse": like(q, shape=q.shape[:-1], dtype=jnp.float32)}


def floats(*shape: int) -> Shaped:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def cpu_workers() -> int:
    """The most threads that a CPU kernel may use, as each needs scratch of its own."""
    return min(os.cpu_count() or 1, 128)


def cpu_padded_dim(head_dim: int) -> int:
    step = CONSTANTS["attention_cpu_dim_step"]
    return -(-head_dim // step) * step


def cpu_scratch(head_dim: int) -> Shaped:
    """A row for each thread: its arena, in cpu_tiles.h."""
    heads = CONSTANTS["attention_cpu_arena_heads"] * cpu_padded_dim(head_dim)
    return floats(cpu_workers(), heads + CONSTANTS["attention_cpu_arena_scores"])


def tile_scratch(backend: str, q: Shaped, **_: Any) -> dict[str, Shaped]:
    """For kernels that never split their keys. A GPU's needs only a counter."""
    return {"scratch": cpu_scratch(q.shape[-1]) if backend == "cpu" else floats(1, 4)}
