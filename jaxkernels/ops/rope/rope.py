"""Rotary embeddings of separate query and key arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, public
from jaxkernels.ops.rms_norm import norm_options, weight_grad_shape
from jaxkernels.ops.rope.rotation import (
    ROTATION_AXES,
    TABLE_TANGENTS,
    rotation_arguments,
    weight_grad_scratch,
)
from jaxkernels.reference.precision import gradients, widen
from jaxkernels.reference.rope.rope import transform_heads

_HEADS = {"q": "... H _", "k": "... G _"}
_SHARED = {**ROTATION_AXES, "cos": "... _", "sin": "... _", "q_weight": "_", "k_weight": "_"}


def _for_both(*suffixes: str) -> dict[str, str]:
    return {name + suffix: axes for suffix in suffixes for name, axes in _HEADS.items()}


def _take(named: dict[str, Any], *suffixes: str) -> list[list[Any]]:
    """Removes q's arrays and k's from the arguments, which leaves those that they share."""
    return [[named.pop(name + suffix) for suffix in suffixes] for name in _HEADS]


def _reference(**named: Any) -> tuple[Any, ...]:
    groups = _take(named, "", "_weight", "_residual")
    (q, q_sum), (k, k_sum) = (transform_heads(*group, **named) for group in groups)
    return q, k, q_sum, k_sum


def _backward_reference(wrt: tuple[str, ...], **named: Any) -> tuple[Any, ...]:
    def one(x: Any, total: Any, weight: Any, out_grad: Any, sum_grad: Any) -> tuple[Any, Any]:
        if out_grad is None:
            return None, None
        # Without a norm the op is linear, nothing is saved, and any point will do.
        point = next(p for p in (total, x, jnp.zeros_like(out_grad)) if p is not None)
        grad, weight_grad = gradients(
            lambda x, w: transform_heads(x, w, None, **named)[0], out_grad, point, weight
        )
        if sum_grad is not None:
            grad += widen(sum_grad)
        return grad.astype(out_grad.dtype), weight_grad

    groups = _take(named, "", "_sum", "_weight", "_out_grad", "_sum_grad")
    (q_grad, q_weight_grad), (k_grad, k_weight_grad) = (one(*group) for group in groups)
    return q_grad, k_grad, q_weight_grad, k_weight_grad


def norm_weight_grads(q_weight: Any, k_weight: Any, wrt: tuple[str, ...], **_: Any) -> Any:
    return {
        "q_weight_grad": weight_grad_shape(q_weight, "q_weight" in wrt),
        "k_weight_grad": weight_grad_shape(k_weight, "k_weight" in wrt),
    }


def _backward_shapes(q_out_grad: Any, k_out_grad: Any, **named: Any) -> Any:
    return {"q_grad": q_out_grad, "k_grad": k_out_grad, **norm_weight_grads(**named)}


def _shapes(q: Any, k: Any, q_residual: Any, k_residual: Any, **_: Any) -> Any:
    return {"q_out": q, "k_out": k, "q_sum": q_residual, "k_sum": k_residual}


def _unneeded(q_residual: Any, eps: float | None = None, **_: Any) -> tuple[str, ...]:
    return ("q", "k") if eps is None or q_residual is not None else ()


def heads_op(name: str) -> Op:
    """These ops are one kernel, with optional steps. Each has its own name in a program."""
    backward = Op(
        f"{name}_backward",
        operands={**_for_both("_out_grad", "_sum_grad", "", "_sum"), **_SHARED},
        results={**_for_both("_grad"), "q_weight_grad": "_ | ... H", "k_weight_grad": "_ | ... G"},
        shapes=_backward_shapes,
        reference=_backward_reference,
        scratch=weight_grad_scratch,
    )
    covered = {name: f"{name}_grad" for name in ("q", "k", "q_weight", "k_weight")}
    return Op(
        name,
        operands={**_for_both("", "_residual"), **_SHARED},
        results=_for_both("_out", "_sum"),
        shapes=_shapes,
        reference=_reference,
        tangent_options=TABLE_TANGENTS,
        backward=Backward(
            backward,
            {**covered, "q_residual": "q_grad", "k_residual": "k_grad"},
            optional=("q_sum_grad", "k_sum_grad"),
            unneeded=_unneeded,
        ),
    )


_ROPE, _APPLY_ROTARY, _QK_NORM_ROPE = map(heads_op, ("rope", "apply_rotary", "qk_norm_rope"))


def _checked_heads(check: Checker, q: ArrayLike, k: ArrayLike | None) -> tuple[jax.Array, Any]:
    q = check.floats("q", q, min_rank=2)
    if k is None:
        return q, None
    k = check.floats("k", k, min_rank=2, dtype=q.dtype)
    check.shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]))
    return q, k


@public()
def rope(
    q: ArrayLike,
    k: ArrayLike | None,
    positions: ArrayLike,
    table: ArrayLike,
    *,
    interleaved: bool = False,
    rotary_last: bool = False,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """Applies rotary position embeddings (RoPE) to queries and keys.

    The first `R` elements of each head form pairs, and each pair is rotated by an angle that
    `table` gives for the token's position.

    Args:
      q: `[..., H, D]`.
      k: `[..., G, D]`, or None.
      positions: integers that broadcast to `[...]`, or `[3, ...]` with `mrope_section`.
      table: `[P, R]` from `rope_table`, or complex64 `[P, R/2]`. Pass a float32 table of
        alternating cosines and sines as `table.view(jnp.complex64)`.
      interleaved: pairs are `(2j, 2j + 1)`, as in GPT-J, and not `(j, j + R/2)`, as in NeoX.
      rotary_last: rotates the last `R` elements of a head, and not the first.
      inverse: turns the other way.
      mrope_section: for the M-RoPE of vision models: how many pairs take the time, the height and
        the width position.
      mrope_interleaved: the three take turns, as in Qwen3-VL, and not one section each.

    Returns:
      `(q, k)`, with the shapes and type that they came with.

    >>> q = jnp.array([[[1.0, 0.0]], [[1.0, 0.0]]])  # 2 tokens, with one head of one pair
    >>> q, _ = jk.rope(q, None, jnp.arange(2), jk.rope_table(2, 16))
    >>> print(q[:, 0])  # turned by 0 and by 1 radian
    [[1.    0.   ]
     [0.54  0.841]]
    """
    check = Checker("rope")
    q, k = _checked_heads(check, q, k)
    options = interleaved, rotary_last, inverse, mrope_section, mrope_interleaved
    rotation = rotation_arguments(check, positions, table, q.shape[:-2], q.shape[-1], *options)
    return _ROPE(q=q, k=k, implementation=implementation, **rotation)[:2]


@public()
def apply_rotary(
    q: ArrayLike,
    k: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """RoPE in transformers' form, `x·cos + rotate_half(x)·sin`, on `R` elements of each head.

    Args:
      q: `[..., H, D]`. Its first `R` elements are rotated.
      k: `[..., G, D]`, or None.
      cos: broadcasts to `[..., R]`. All heads share it.
      sin: likewise.

    Returns:
      `(q, k)`, with the shapes and type that they came with.

    >>> q, _ = jk.apply_rotary(jnp.array([[1.0, 2.0]]), None, jnp.zeros(2), jnp.ones(2))
    >>> print(q)  # a quarter turn
    [[-2.  1.]]
    """
    check = Checker("apply_rotary")
    q, k = _checked_heads(check, q, k)
    cos, sin = check.floats("cos", cos, min_rank=1), check.floats("sin", sin, min_rank=1)
    size = cos.shape[-1]
    expected = f"have an even width of at most the head size, {q.shape[-1]}"
    check.that(size % 2 == 0 and 0 < size <= q.shape[-1], "cos", expected, f"shape {cos.shape}")
    check.that(sin.shape[-1] == size, "sin", f"have the width of cos, {size}", f"shape {sin.shape}")
    cos, sin = (
        check.broadcast(n, x, (*q.shape[:-2], size)) for n, x in (("cos", cos), ("sin", sin))
    )
    return _APPLY_ROTARY(q=q, k=k, cos=cos, sin=sin, implementation=implementation)[:2]


@public(traced=["residual"])
def qk_norm_rope(
    q: ArrayLike,
    k: ArrayLike | None,
    positions: ArrayLike,
    table: ArrayLike,
    q_weight: ArrayLike | None,
    k_weight: ArrayLike | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: tuple[ArrayLike, ArrayLike | None] | None = None,
    interleaved: bool = False,
    rotary_last: bool = False,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """`rms_norm` over each head of the queries and keys, then `rope`, in one kernel, as in Qwen3.

    The other arguments are those of `rope` and `rms_norm`.

    Args:
      q: `[..., H, D]`.
      k: `[..., G, D]`, or None.
      q_weight: `[D]`, or None for a norm with no scaling.
      k_weight: likewise.
      residual: `(q_residual, k_residual)`, which are added first, as in `add_rms_norm`.

    Returns:
      `(q, k)`, with the shapes and type that they came with. With `residual`, it is
      `(q, k, q_sum, k_sum)`.

    >>> q, k, weight = jnp.ones((3, 4, 8)), jnp.ones((3, 2, 8)), jnp.ones(8)
    >>> q, k = jk.qk_norm_rope(q, k, jnp.arange(3), jk.rope_table(8, 16), weight, weight)
    >>> q.shape, k.shape
    ((3, 4, 8), (3, 2, 8))
    """
    check = Checker("qk_norm_rope")
    q, k = _checked_heads(check, q, k)
    options = interleaved, rotary_last, inverse, mrope_section, mrope_interleaved
    named = rotation_arguments(check, positions, table, q.shape[:-2], q.shape[-1], *options)
    named["q_weight"] = check.weight("q_weight", q_weight, q.shape[-1])
    if k is not None:
        named["k_weight"] = check.weight("k_weight", k_weight, q.shape[-1])
    if residual is not None:
        q_residual, k_residual = check.pair("residual", residual, "(q_residual, k_residual)")
        named["q_residual"] = check.matching("residual[0]", q_residual, q)
        if k is None:
            check.that(k_residual is None, "residual[1]", "be None when k is", "an array")
        else:
            named["k_residual"] = check.matching("residual[1]", k_residual, k)
    named |= norm_options(check, eps, weight_offset)
    results = _QK_NORM_ROPE(q=q, k=k, implementation=implementation, **named)
    return results[:2] if residual is None else results
