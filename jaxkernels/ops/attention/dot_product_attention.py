"""Dense attention behind the arguments of `jax.nn.dot_product_attention`, and those of Flax."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker, Implementation, saturate_indices
from jaxkernels.ops.attention import shared
from jaxkernels.ops.attention.attention import ATTENTION, checked_mask, checked_qkv, for_each_pair
from jaxkernels.reference.precision import widen

_FARTHEST = 2**31 - 1


def _implementation(check: Checker, asked: Any, biased: bool) -> Implementation:
    expected = 'be None or "native" for our fused kernel, or "xla" or "reference" for plain XLA'
    known = asked in (None, "native", "xla", "reference")
    check.that(known, "implementation", expected, repr(asked))
    expected = "be None if there is a bias, which no kernel takes"
    check.that(not biased or asked != "native", "implementation", expected, repr(asked))
    return "reference" if biased or asked == "xla" else asked


def _check_precision(check: Checker, precision: Any) -> None:
    """Products are as precise as the highest level, so all are met. An algorithm would not be."""
    try:
        jax.tree.map(jax.lax.Precision, precision)
    except ValueError:
        check.fail("precision", "be None or a jax.lax.Precision", repr(precision))


def _promoted(check: Checker, dtype: Any, **named: Any) -> dict[str, jax.Array]:
    """With one type as in Flax, and at least one batch axis as in jax.nn."""
    arrays = {name: check.floats(name, value, min_rank=3) for name, value in named.items()}
    dtype = jnp.result_type(*arrays.values()) if dtype is None else dtype
    dtype = check.float_dtype("dtype", dtype)
    return {name: (x[None] if x.ndim == 3 else x).astype(dtype) for name, x in arrays.items()}


def _band(check: Checker, is_causal: bool, window: Any) -> dict[str, Any]:
    left = right = None
    if window is not None:
        name = "local_window_size"
        sides = check.pair(name, window, "(left, right)") if np.ndim(window) else [window] * 2
        left, right = (min(check.integer(name, n, minimum=-_FARTHEST), _FARTHEST) for n in sides)
    if check.flag("is_causal", is_causal):
        right = min(right or 0, 0)
    return {"left": left, "right": right, "align_ends": False}


def _segments(check: Checker, name: str, lengths: Any, x: jax.Array, padding: int) -> jax.Array:
    """0 for each of x's tokens that is within its sequence's length, and `padding` after it."""
    if lengths is None:
        return jnp.zeros(x.shape[:-2], jnp.int32)
    lengths = check.indices(name, jnp.asarray(saturate_indices(lengths)))
    ends = check.broadcast(name, lengths, x.shape[:-3])[..., None]
    positions = jax.lax.broadcasted_iota(jnp.int32, x.shape[:-2], x.ndim - 3)
    return jnp.where(positions < ends, jnp.int32(0), jnp.int32(padding))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation | Literal["xla"] = None,
    return_residual: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    force_fp32_for_softmax: bool = False,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    module: Any = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> Any:
    """`jax.nn.dot_product_attention` on `attention`'s kernel, and an `attention_fn` for Flax.

    Args:
      query: `[..., Tq, H, D]`. Query `i` sits at position `i`.
      key: `[..., Tk, G, D]`, where `G` divides `H`.
      value: like `key`, with any head size.
      bias: broadcasts to `[..., H, Tq, Tk]`, and is added to the scores. A call with a bias runs
        in plain XLA, which stores the scores.
      mask: broadcasts to `[..., H, Tq, Tk]`. A query sees only keys where it is nonzero.
      scale: of the scores, `D ** -0.5` by default. A traced one multiplies `query`.
      is_causal: a query sees only the keys up to its own position.
      query_seq_lengths: `[...]`. Later queries see no key.
      key_value_seq_lengths: `[...]`. Later keys are not seen.
      local_window_size: `(left, right)`, or one number for both: how many keys a query sees before
        and after its own position.
      implementation: as for every op, or `"xla"`, which is `"reference"`.
      return_residual: also return the `[..., Tq, H]` log-sum-exp of the scores. As in JAX, it has
        the result's type and no derivative.
      dtype: the type to compute in; by default the widest of the three arrays'.
      precision: any `jax.lax.Precision`. Products always have the highest.
      force_fp32_for_softmax: either way, the softmax is in float32.
      dropout_rate: must be 0 unless `deterministic`. There is no dropout, so `dropout_rng` and
        `broadcast_dropout` have nothing to act on.
      module: must be None, as must the two einsums. Flax uses them to get at the attention
        weights, which the kernel never stores.

    Returns:
      An array like `query` with `value`'s head size, or `(out, residual)`. A query that sees no
      key gives zeros and `-inf`.

    >>> q, k, v = jnp.ones((2, 5, 4, 8)), jnp.ones((2, 5, 2, 8)), jnp.ones((2, 5, 2, 8))
    >>> jk.dot_product_attention(q, k, v, is_causal=True).shape
    (2, 5, 4, 8)
    """
    check = Checker("dot_product_attention")
    expected = "be 0 unless deterministic=True, since the kernel has no dropout"
    check.that(deterministic or not dropout_rate, "dropout_rate", expected, dropout_rate)
    for name, hook in {
        "module (from sow_weights=True)": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }.items():
        expected = "be None, since the kernel never stores the attention weights"
        check.that(hook is None, name, expected, type(hook).__name__)
    _check_precision(check, precision)

    q, k, v = checked_qkv(check, **_promoted(check, dtype, query=query, key=key, value=value))
    if isinstance(scale, Tracer):
        check.shape("scale", scale, ())
        q, scale = (widen(q) * widen(check.array("scale", scale))).astype(q.dtype), 1.0
    segments = {}
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        segments = {
            "query_segments": _segments(check, "query_seq_lengths", query_seq_lengths, q, -1),
            "key_segments": _segments(check, "key_value_seq_lengths", key_value_seq_lengths, k, 1),
        }
    out, lse = ATTENTION(
        q=q,
        k=k,
        v=v,
        bias=None if bias is None else for_each_pair(check, "bias", bias, q, k),
        mask=checked_mask(check, mask, q, k),
        scale=shared.score_scale(check, np.asarray(scale).tolist(), q.shape[-1]),
        softcap=None,
        drops_lse=not check.flag("return_residual", return_residual),
        implementation=_implementation(check, implementation, bias is not None),
        **segments,
        **_band(check, is_causal, local_window_size),
    )
    if check.array("query", query).ndim == 3:
        out, lse = out[0], lse[0]
    if return_residual:
        return out, jax.lax.stop_gradient(lse).astype(out.dtype)
    return out
