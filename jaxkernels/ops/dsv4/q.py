"""DeepSeek-V4's two kinds of query."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, Op, Shaped, like, public
from jaxkernels.ops.rms_norm import norm_options
from jaxkernels.ops.rope.rope import heads_op
from jaxkernels.ops.rope.rotation import ROTATION_AXES, TABLE_TANGENTS, dsv4_rotation
from jaxkernels.reference.dsv4 import indexer_q as reference


def _indexer_shapes(q: Shaped, weights: Shaped, **_: Any) -> Any:
    return {
        "q_fp8": like(q, dtype=jnp.float8_e4m3fn),
        "weights_out": like(weights, dtype=jnp.float32),
    }


_Q_NORM_ROPE = heads_op("dsv4_q_norm_rope")

_INDEXER_Q = Op(
    "dsv4_indexer_q",
    operands={"q": "... H _", "weights": "... H", **ROTATION_AXES},
    results={"q_fp8": "... H _", "weights_out": "... H"},
    shapes=_indexer_shapes,
    reference=reference.indexer_q,
    tangent_options=TABLE_TANGENTS,
)


@public()
def q_norm_rope(
    q: ArrayLike,
    positions: ArrayLike,
    table: ArrayLike,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """Prepares attention's queries: `rms_norm` with no weight over each head, then the rotation.

    `q` is `[..., H, D]`, and the result is like it. `positions` and `table` are those of `rope`.

    >>> jk.dsv4.q_norm_rope(jnp.ones((3, 2, 512)), jnp.arange(3), jk.rope_table(64, 16)).shape
    (3, 2, 512)
    """
    check = Checker("dsv4.q_norm_rope")
    q = check.floats("q", q, min_rank=2)
    named = dsv4_rotation(check, positions, table, q.shape[:-2], q.shape[-1])
    named |= norm_options(check, eps, 0.0)
    return _Q_NORM_ROPE(q=q, implementation=implementation, **named)[0]


@public()
def indexer_q(
    q: ArrayLike,
    weights: ArrayLike,
    positions: ArrayLike,
    table: ArrayLike,
    *,
    weight_scale: float = 1.0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Prepares the queries of the indexer, which picks the keys for `sparse_attention`.

    It rotates each head, takes its orthonormal Hadamard transform `y`, and rounds that to FP8 with
    the scale `s = max(amax(y), 1e-4) / 448`.

    Args:
      q: `[..., H, 128]`.
      weights: `[..., H]`, each head's weight in the indexer's score.
      positions: as in `rope`, like `table`.

    Returns:
      `y / s` as float8_e4m3fn `[..., H, 128]`, and `weights · weight_scale · s` as float32.

    >>> q, weights, table = jnp.ones((3, 2, 128)), jnp.ones((3, 2)), jk.rope_table(64, 16)
    >>> q, weights = jk.dsv4.indexer_q(q, weights, jnp.arange(3), table)
    >>> print(q.dtype, q.shape, weights.shape)
    float8_e4m3fn (3, 2, 128) (3, 2)
    """
    check = Checker("dsv4.indexer_q")
    q, weights = check.floats("q", q, min_rank=2), check.floats("weights", weights)
    check.shape("q", q, (*q.shape[:-1], reference.WIDTH))
    check.shape("weights", weights, q.shape[:-1])
    return _INDEXER_Q(
        q=q,
        weights=weights,
        weight_scale=check.number("weight_scale", weight_scale),
        implementation=implementation,
        **dsv4_rotation(check, positions, table, q.shape[:-2], reference.WIDTH),
    )
