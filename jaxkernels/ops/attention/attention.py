"""Dense attention, for training."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import (
    Backward,
    Checker,
    Implementation,
    Op,
    Shaped,
    like,
    public,
    saturate_indices,
)
from jaxkernels._core.exactness import checked_exact, refuse
from jaxkernels.ops.attention import cudnn, gpu, packed, shared
from jaxkernels.reference.attention import attention as reference
from jaxkernels.reference.precision import gradients, widen

_HEADS = "... _ G _"
_OPERANDS = {
    **dict.fromkeys("qkv", _HEADS),
    "query_segments": "... _",
    "key_segments": "... _",
    "mask": "... G _ _",
    "sinks": "G",
}
_RESULTS = {"out": _HEADS, "lse": "... _ G"}


def _shapes(q: Shaped, v: Shaped, **_: Any) -> dict[str, Shaped]:
    return shared.out_and_lse(like(q, shape=(*q.shape[:-1], v.shape[-1])))


def _backward_shapes(wrt: tuple[str, ...], **operands: Any) -> dict[str, Shaped]:
    return {f"{name}_grad": operands[name] for name in {"q", "k", "v", *wrt}}


def _scratch(backend: str, **arguments: Any) -> dict[str, Shaped]:
    if backend == "cpu":
        workers, floats = shared.cpu_scratch(max(arguments[n].shape[-1] for n in "qv")).shape
        size = 4 * workers * floats
    else:
        size = gpu.scratch(**arguments)
    return {"scratch": jax.ShapeDtypeStruct((size,), jnp.uint8)}


def _run_kernel(backend: str, **arguments: Any) -> Any:
    kernel = partial(ATTENTION.call_kernel, backend)
    return kernel(**arguments) if backend == "cpu" else gpu.forward(kernel, **arguments)


def _lower(backend: str, drops_lse: bool, exact: bool | None = None, **arguments: Any) -> Any:
    out, lse = _shapes(**arguments).values()
    no_lse = jnp.full(lse.shape, -jnp.inf, lse.dtype)
    if 0 in arguments["k"].shape:
        return jnp.zeros(out.shape, out.dtype), no_lse
    if exact and 0 not in out.shape:
        return packed.forward(backend, **arguments)
    if cudnn.is_wanted(backend, drops_lse, **arguments) and (results := cudnn.run(**arguments)):
        return results[0], no_lse
    return _run_kernel(backend, **arguments)


def _sinks_grad(
    sinks: jax.Array, out: jax.Array, lse: jax.Array, out_grad: jax.Array, **_: Any
) -> jax.Array:
    """`out` is proportional to sigmoid(lse − sink)."""
    terms = jax.nn.sigmoid(widen(sinks) - lse) * jnp.sum(widen(out) * widen(out_grad), axis=-1)
    terms = jnp.where(lse == -jnp.inf, 0, terms)
    return -terms.sum(axis=range(lse.ndim - 1)).astype(sinks.dtype)


def _qkv_grads(backend: str, drops_lse: bool, exact: bool | None = None, **arguments: Any) -> Any:
    if 0 in arguments["q"].shape + arguments["k"].shape:
        return [jnp.zeros_like(arguments[name]) for name in "qkv"]
    if cudnn.is_wanted(backend, drops_lse, **arguments):
        if grads := cudnn.run(**arguments):
            return grads
        # Before `vmap` changed its shapes, cuDNN may have run the forward pass, and left no lse.
        inputs = {n: x for n, x in arguments.items() if not n.startswith(("out", "lse"))}
        arguments["lse"] = _run_kernel(backend, **inputs)[1]
    kernel = partial(_BACKWARD.call_kernel, backend, wrt=("q", "k", "v"))
    return kernel(**arguments)[:3] if backend == "cpu" else gpu.backward(kernel, **arguments)


def _lower_backward(backend: str, wrt: tuple[str, ...], **arguments: Any) -> Any:
    return *_qkv_grads(backend, **arguments), _sinks_grad(**arguments) if "sinks" in wrt else None


def _reference(*arrays: Any, drops_lse: bool, exact: bool | None = None, **arguments: Any) -> Any:
    return reference.attention(*arrays, **arguments)


def _backward_reference(
    out: Any, lse: jax.Array, out_grad: jax.Array, lse_grad: Any, wrt: Any, **arguments: Any
) -> Any:
    primals = [arguments.pop(name) for name in ("q", "k", "v", "sinks")]
    cotangents = out_grad, jnp.zeros_like(lse) if lse_grad is None else lse_grad
    wide = gradients(partial(_reference, **arguments), cotangents, *primals)
    return jax.tree.map(lambda grad, primal: grad.astype(primal.dtype), wide, tuple(primals))


_BACKWARD = Op(
    "attention_backward",
    operands={**_OPERANDS, **_RESULTS, "out_grad": _HEADS, "lse_grad": _RESULTS["lse"]},
    results={"q_grad": _HEADS, "k_grad": _HEADS, "v_grad": _HEADS, "sinks_grad": "G | ..."},
    shapes=_backward_shapes,
    reference=_backward_reference,
    broadcast=("mask",),
    scratch=_scratch,
    lower=_lower_backward,
)

# Its options are `scale`, `softcap`, `exact`, the band of `reference.visible_pairs`, and
# `drops_lse`, which promises that the caller will not use that result. Only the reference takes a
# bias.
ATTENTION = Op(
    "attention",
    operands={**_OPERANDS, "bias": _OPERANDS["mask"]},
    results=_RESULTS,
    shapes=_shapes,
    reference=_reference,
    backward=Backward(
        _BACKWARD, {n: f"{n}_grad" for n in ("q", "k", "v", "sinks")}, optional=("lse_grad",)
    ),
    broadcast=("mask", "bias"),
    scratch=_scratch,
    lower=_lower,
)


def checked_qkv(check: Checker, **named: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The three arrays, which come under the names that errors should give them."""
    q_name, k_name, v_name = named
    q = check.floats(q_name, named[q_name], min_rank=3)
    k, v = (check.floats(n, named[n], min_rank=3, dtype=q.dtype) for n in (k_name, v_name))
    batch = q.shape[:-3]
    expected = f"have {q_name}'s batch axes, {batch}"
    check.that(k.shape[:-3] == batch, k_name, expected, f"shape {k.shape}")
    shared.check_heads(check, q, k.shape[-2], k.shape[-1], name=q_name)
    expected = f"have {k_name}'s shape, {k.shape}, with any head size above 0"
    fits = v.shape[:-1] == k.shape[:-1] and v.shape[-1] > 0
    check.that(fits, v_name, expected, f"shape {v.shape}")
    return q, k, v


def for_each_pair(check: Checker, name: str, value: Any, q: Shaped, k: Shaped) -> jax.Array:
    """An array that broadcasts to `[..., H, Tq, Tk]`, with that many axes and no more elements."""
    array = check.array(name, saturate_indices(value))
    pairs = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    jax.eval_shape(partial(check.broadcast, name, shape=pairs), array)
    return jnp.expand_dims(array, range(len(pairs) - array.ndim))


def checked_mask(check: Checker, mask: Any, q: Shaped, k: Shaped) -> jax.Array | None:
    return None if mask is None else for_each_pair(check, "mask", mask, q, k).astype(bool)


@public(traced=("mask", "sinks"), labels=("segment_ids",))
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
    mask: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    exact: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention for training: `softmax(scale · q kᵀ) v`, causal by default.

    It is differentiable, and neither pass stores the `[Tq, Tk]` scores or repeats the keys for
    each query head.

    Args:
      q: `[..., Tq, H, D]`. Query `i` sits at position `i + Tk − Tq`, so the last query sees all
        keys. (`jax.nn.dot_product_attention` puts it at `i`.)
      k: `[..., Tk, G, D]`, where `G` divides `H`. Head `h` reads KV head `h // (H/G)`.
      v: like `k`. It may have a head size of its own, which the result then has.
      causal: a query sees only the keys up to its own position.
      scale: multiplies the scores. It is `D ** -0.5` by default.
      window: a causal query sees only this many keys, its own included.
      softcap: turns a score `z` into `softcap · tanh(z / softcap)`.
      segment_ids: `[..., T]`, for documents packed into one row, where `Tq = Tk = T`. A query sees
        only keys with its own id. Ids may be integers or booleans, in any order.
      mask: broadcasts to `[..., H, Tq, Tk]`. A query sees only keys where it is nonzero.
      sinks: `[H]`, one more logit for each head in the softmax's denominator.
      return_lse: also return the float32 `[..., Tq, H]` log-sum-exp of the visible scores, without
        the sink. With it, results over parts of the keys can be merged.
      exact: give the same bits as `paged_attention(exact=True)`, however the sequences are batched
        and packed. It is for causal attention with no `mask`, and heads of up to 256.

    Returns:
      `[..., Tq, H, D]`, of the type of `q`, or `(out, lse)` with `return_lse`. A query that sees no
      key gives zeros and `-inf`.

    >>> q = k = jnp.zeros((3, 1, 1))  # Equal scores, so each query averages the values it sees.
    >>> v = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> print(jk.attention(q, k, v).ravel())
    [2. 3. 5.]
    >>> print(jk.attention(q, k, v, segment_ids=jnp.array([0, 0, 1])).ravel())
    [2. 3. 9.]
    """
    check = Checker("attention")
    q, k, v = checked_qkv(check, q=q, k=k, v=v)
    check.that(causal or window is None, "window", "be None unless causal", window)
    options = shared.score_options(check, q.shape[-1], scale, window, softcap)
    window = options.pop("window")
    options |= checked_exact(check, exact, implementation, q.dtype)
    if options["exact"]:
        shared.check_exact_heads(check, max(q.shape[-1], v.shape[-1]))
        if mask is not None or not causal:
            refuse(check, "a mask or causal=False; segment_ids and window are covered")
    if segment_ids is not None:
        lengths = q.shape[-3], k.shape[-3]
        check.that(len(set(lengths)) == 1, "segment_ids", "come with Tq = Tk", lengths)
    ids = check.labels("segment_ids", segment_ids, q.shape[:-2])
    out, lse = ATTENTION(
        q=q,
        k=k,
        v=v,
        query_segments=ids,
        key_segments=ids,
        mask=checked_mask(check, mask, q, k),
        sinks=check.weight("sinks", sinks, q.shape[-2]),
        left=None if window is None else window - 1,
        right=0 if check.flag("causal", causal) else None,
        align_ends=True,
        drops_lse=not check.flag("return_lse", return_lse),
        **options,
    )
    return (out, lse) if return_lse else out
