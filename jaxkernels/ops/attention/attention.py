"""Dense attention, for training."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, public
from jaxkernels.ops.attention import shared
from jaxkernels.ops.attention.gpu import blockwise_backward, with_cudnn
from jaxkernels.reference.attention import attention as reference
from jaxkernels.reference.precision import gradients

_HEADS = "... _ G _"
_OPERANDS = {"q": _HEADS, "k": _HEADS, "v": _HEADS, "segment_ids": "... _"}
_RESULTS = {"out": _HEADS, "lse": "... _ G"}


def _lower(backend: str, q: jax.Array, k: jax.Array, **others: Any) -> Any:
    unused_lse = jnp.zeros(q.shape[:-1], jnp.float32)
    if q.size == 0 or k.size == 0:
        return jnp.zeros_like(q), unused_lse
    if backend == "cuda" and (cudnn := with_cudnn(q, k, **others)):
        return cudnn[0], unused_lse
    return _ATTENTION.call_kernel(backend, q=q, k=k, **others)


def _lower_backward(
    backend: str, q: jax.Array, k: jax.Array, lse_grad: Any, wrt: Any, **others: Any
) -> Any:
    if q.size == 0 or k.size == 0:
        return jnp.zeros_like(q), jnp.zeros_like(k), jnp.zeros_like(k)
    if backend == "cpu":
        return _BACKWARD.call_kernel(backend, q=q, k=k, **others)
    saved = {name: others.pop(name) for name in ("out", "lse", "out_grad")}
    if backend == "cuda" and (cudnn := with_cudnn(q, k, out_grad=saved["out_grad"], **others)):
        return cudnn
    return blockwise_backward(q, k, **others, **saved)


def _backward_reference(
    q: jax.Array, k: jax.Array, v: jax.Array, out_grad: jax.Array, **others: Any
) -> Any:
    options = {n: x for n, x in others.items() if n not in ("out", "lse", "lse_grad", "wrt")}
    wide = gradients(lambda q, k, v: reference.attention(q, k, v, **options)[0], out_grad, q, k, v)
    return tuple(gradient.astype(q.dtype) for gradient in wide)


_BACKWARD = Op(
    "attention_backward",
    operands={**_OPERANDS, **_RESULTS, "out_grad": _HEADS, "lse_grad": _RESULTS["lse"]},
    results={"q_grad": _HEADS, "k_grad": _HEADS, "v_grad": _HEADS},
    shapes=lambda q, k, **_: {"q_grad": q, "k_grad": k, "v_grad": k},
    reference=_backward_reference,
    scratch=shared.tile_scratch,
    lower=_lower_backward,
)

_ATTENTION = Op(
    "attention",
    operands=_OPERANDS,
    results=_RESULTS,
    shapes=shared.out_and_lse,
    reference=reference.attention,
    backward=Backward(_BACKWARD, {n: f"{n}_grad" for n in "qkv"}, optional=("lse_grad",)),
    scratch=shared.tile_scratch,
    lower=_lower,
)


@public(labels=("segment_ids",))
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Differentiable attention that stores no scores and repeats no keys.

    Args:
      q: `[..., Tq, H, D]`. Query `i` sits at position `i + Tk − Tq`, so the last query sees all
        keys. (`jax.nn.dot_product_attention` puts it at `i`.)
      k: `[..., Tk, G, D]`, where `G` divides `H`. Head `h` reads KV head `h // (H/G)`.
      v: like `k`.
      causal: a query sees only the keys up to its own position.
      scale: of the scores, `D ** -0.5` by default.
      window: a causal query sees only this many keys, its own included.
      softcap: turns a score `z` into `softcap · tanh(z / softcap)`.
      segment_ids: `[..., T]`, where `Tq = Tk`. A query sees only keys with its own id.

    Returns:
      An array like `q`. A query that sees no key gives zeros.
    """
    check = Checker("attention")
    q = check.floats("q", q, min_rank=3)
    k = check.floats("k", k, min_rank=3, dtype=q.dtype)
    batch = q.shape[:-3]
    check.that(k.shape[:-3] == batch, "k", f"have q's batch axes, {batch}", f"shape {k.shape}")
    shared.check_heads(check, q, *k.shape[-2:])
    check.that(causal or window is None, "window", "be None unless causal", window)
    ids = None
    if segment_ids is not None:
        lengths = q.shape[-3], k.shape[-3]
        check.that(len(set(lengths)) == 1, "segment_ids", "come with Tq = Tk", lengths)
        ids = check.broadcast("segment_ids", check.labels("segment_ids", segment_ids), q.shape[:-2])
    return _ATTENTION(
        q=q,
        k=k,
        v=check.matching("v", v, k),
        segment_ids=ids,
        causal=check.flag("causal", causal),
        implementation=implementation,
        **shared.score_options(check, q.shape[-1], scale, window, softcap),
    )[0]
