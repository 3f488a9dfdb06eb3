"""The gated delta rule, for training and for inference."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.ops.attention.shared import score_scale
from jaxkernels.ops.recurrent import delta_scratch, sequences
from jaxkernels.ops.recurrent.delta_scratch import MAX_KEY_DIM
from jaxkernels.reference.precision import gradients, wide_dtype, widen
from jaxkernels.reference.recurrent import gated_delta_rule as reference

_HEADS, _GATES, _STATE = "... _ H _", "... _ H", "... H _ _"
_DIFFERENTIABLE = {
    "q": _HEADS,
    "k": _HEADS,
    "v": _HEADS,
    "g": _GATES,
    "beta": _GATES,
    "initial_state": _STATE,
}
_ACTIVATIONS = ("q", "k", "v")  # Their gradients have their own type, and the others' are float32.
_OPERANDS = _DIFFERENTIABLE | {"segment_ids": "... _"}


def _state_shape(k: Shaped, v: Shaped) -> tuple[int, ...]:
    return *v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1]


def _shapes(k: Shaped, v: Shaped, return_state: bool, **_: Any) -> Any:
    state = like(v, shape=_state_shape(k, v), dtype=wide_dtype(v.dtype))
    return {"out": v, "state": state if return_state else None}


def _backward_shapes(**arguments: Any) -> Any:
    arrays = {name: arguments[name] for name in _DIFFERENTIABLE if arguments[name] is not None}
    return {
        f"{name}_grad": like(array, dtype=None if name in _ACTIVATIONS else wide_dtype(array.dtype))
        for name, array in arrays.items()
    }


def _backward_reference(
    out_grad: jax.Array, state_grad: Any, wrt: tuple[str, ...], **arguments: Any
) -> Any:
    arguments["return_state"] = state_grad is not None
    found = gradients(
        lambda primals: reference.gated_delta_rule(**arguments | primals),
        (out_grad, state_grad),
        {name: arguments[name] for name in _DIFFERENTIABLE},
    )[0]
    return tuple(
        found[n].astype(out_grad.dtype) if n in _ACTIVATIONS else found[n] for n in _DIFFERENTIABLE
    )


def _lower(op: Op, backend: str, **arguments: Any) -> Any:
    """A GPU may get float16 as float32. An MI200's matrix units take its many subnormals for zero,
    and the factors that normalise a small q or k would take products past its range."""
    narrow = {n: x for n, x in arguments.items() if getattr(x, "dtype", None) == jnp.float16}
    widens = backend == "rocm" or (backend != "cpu" and arguments["normalize_qk"])
    if not (widens and narrow):
        return op.call_kernel(backend, **arguments)
    results = op.call_kernel(backend, **arguments | jax.tree.map(widen, narrow))
    shapes: Any = op.shapes(**arguments)
    return tuple(
        None if result is None else result.astype(shapes[name].dtype)
        for name, result in zip(op.results, results, strict=True)
    )


def _op(name: str, **description: Any) -> Op:
    op: Op = Op(name, lower=lambda backend, **named: _lower(op, backend, **named), **description)
    return op


_BACKWARD = _op(
    "gated_delta_rule_backward",
    operands=_OPERANDS | {"out_grad": _HEADS, "state_grad": _STATE},
    results={f"{name}_grad": axes for name, axes in _DIFFERENTIABLE.items()},
    shapes=_backward_shapes,
    reference=_backward_reference,
    scratch=delta_scratch.backward,
)

_GATED_DELTA_RULE = _op(
    "gated_delta_rule",
    operands=_OPERANDS,
    results={"out": _HEADS, "state": _STATE},
    shapes=_shapes,
    reference=reference.gated_delta_rule,
    backward=Backward(
        _BACKWARD, {name: f"{name}_grad" for name in _DIFFERENTIABLE}, ("state_grad",)
    ),
    scratch=delta_scratch.forward,
)

_POOL = "_ H _ _"
_STEP = _op(
    "gated_delta_rule_step",
    operands={
        "q": "_ H _",
        "k": "_ H _",
        "v": "_ H _",
        "g": "_ H",
        "beta": "_ H",
        "states": _POOL,
        **sequences.RAGGED_AXES,
    },
    results={"out": "_ H _", "states": _POOL},
    shapes=lambda v, states, **_: {"out": v, "states": states},
    reference=reference.gated_delta_rule_step,
    scratch=delta_scratch.step,
    no_derivative=sequences.inference_only("gated_delta_rule"),
    read_early=tuple(sequences.RAGGED_AXES),
)


def _net_shapes(qkv: Shaped, states: Shaped, **_: Any) -> Any:
    return {"out": like(qkv, shape=(qkv.shape[0], *states.shape[1::2])), "states": states}


# The same kernel on a layer's projections as they are, which leaves XLA nothing to do between them.
_NET_STEP = _op(
    "gated_delta_net_step",
    operands={
        "qkv": "_ _",
        "gates": "_ _",
        "log_rates": "_",
        "rate_biases": "_",
        "states": "_ _ _ _",
        **sequences.RAGGED_AXES,
    },
    results={"out": "_ _ _", "states": "_ _ _ _"},
    shapes=_net_shapes,
    reference=reference.gated_delta_net_step,
    scratch=delta_scratch.step,
    no_derivative=sequences.inference_only("gated_delta_rule"),
    read_early=tuple(sequences.RAGGED_AXES),
)


def _check_key_dim(check: Checker, key_dim: int, implementation: Implementation) -> None:
    expected = f"have heads of 1 to {MAX_KEY_DIM} elements"
    check.kernel_limit(key_dim <= MAX_KEY_DIM, "q and k", expected, key_dim, implementation)


def _checked_tokens(
    check: Checker, inputs: tuple[Any, ...], scale: Any, normalize_qk: Any, implementation: Any
) -> dict[str, Any]:
    q, k, v, g, beta = inputs
    q = check.floats("q", q, min_rank=3)
    k, v = check.matching("k", k, q), check.floats("v", v, dtype=q.dtype)
    *tokens, heads, key_dim = q.shape
    check.that(heads > 0 and key_dim > 0, "q", "have heads that are not empty", f"shape {q.shape}")
    _check_key_dim(check, key_dim, implementation)
    fits = v.shape[:-2] == tuple(tokens) and 0 not in v.shape[-2:] and v.shape[-2] % heads == 0
    expected = f"have the tokens of q, {tuple(tokens)}, and a multiple of its {heads} heads"
    check.that(fits, "v", expected, f"shape {v.shape}")
    gates = {"g": check.floats("g", g), "beta": check.floats("beta", beta)}
    for name, gate in gates.items():
        check.shape(name, gate, v.shape[:-1])
    options = {"scale": score_scale(check, scale, key_dim)}
    options["normalize_qk"] = check.flag("normalize_qk", normalize_qk)
    return {"q": q, "k": k, "v": v, **gates, **options}


@public(traced=("initial_state",), labels=("segment_ids",))
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    segment_ids: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Linear attention that keeps a matrix `S` for each head, in place of keys and values.

    For each token in turn, the state decays, `S ← exp(g) · S`, and what it holds for the key moves
    towards the value, `S ← S + k · (beta · (v − Sᵀk))ᵀ`. The token's result is then `scale · Sᵀq`.

    Args:
      q: `[..., T, Hk, Dk]`. The kernel takes a `Dk` of up to 128.
      k: like `q`.
      v: `[..., T, Hv, Dv]`. Head `h` uses the query and key of head `h // (Hv/Hk)`.
      g: `[..., T, Hv]`, the logarithm of the decay, so at most 0.
      beta: `[..., T, Hv]`, how far the state moves, usually from 0 to 1.
      scale: `Dk ** -0.5` by default.
      normalize_qk: first divide `q` and `k` by `sqrt(Σ x² + 1e-6)`.
      segment_ids: `[..., T]`. The state starts from zero wherever they change.
      initial_state: `[..., Hv, Dk, Dv]`, the state before the first token; zero by default.
      return_state: also return the float32 state after the last token.

    Returns:
      An array like `v`, or `(out, state)`. Both are differentiable.

    >>> q = k = jnp.ones((3, 1, 1))
    >>> v, g, beta = jnp.full((3, 1, 1), 8.0), jnp.zeros((3, 1)), jnp.full((3, 1), 0.5)
    >>> print(jk.gated_delta_rule(q, k, v, g, beta).ravel())  # half way to 8 each time
    [4. 6. 7.]
    """
    check = Checker("gated_delta_rule")
    arguments = _checked_tokens(check, (q, k, v, g, beta), scale, normalize_qk, implementation)
    k, v = arguments["k"], arguments["v"]
    if initial_state is not None:
        initial_state = check.floats("initial_state", initial_state).astype(wide_dtype(v.dtype))
        check.shape("initial_state", initial_state, _state_shape(k, v))
    out, state = _GATED_DELTA_RULE(
        **arguments,
        segment_ids=check.labels("segment_ids", segment_ids, v.shape[:-2]),
        initial_state=initial_state,
        return_state=check.flag("return_state", return_state),
        implementation=implementation,
    )
    return (out, state) if return_state else out


@public(traced=("query_starts",))
def gated_delta_rule_step(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    states: ArrayLike,
    slots: ArrayLike,
    context_lens: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`gated_delta_rule` for inference: it continues `S` sequences from their states in a pool.

    The first five arguments are those of `gated_delta_rule`, with one token axis that holds the new
    tokens of all the sequences.

    Args:
      states: the pool, float32 `[slots, Hv, Dk, Dv]`. If it is donated, it is updated in place.
      slots: `[S]`, each sequence's own place in the pool. A bad one gives NaN.
      context_lens: `[S]`, each sequence's length, counting its new tokens. A sequence with no
        earlier tokens starts from zero, whatever its slot holds. One of length 0 gives zeros, and
        leaves the pool alone.
      query_starts: `[S + 1]`, which divides the tokens among the sequences, as in
        `paged_attention`. Without it, each sequence has one new token.

    Returns:
      `(out, states)`: an array like `v`, and the updated pool.

    >>> q = k = jnp.ones((1, 1, 1))
    >>> v, g, beta = jnp.full((1, 1, 1), 8.0), jnp.zeros((1, 1)), jnp.full((1, 1), 0.5)
    >>> states, slots = jnp.zeros((4, 1, 1, 1)), jnp.array([2])
    >>> for n in (1, 2):
    ...     out, states = jk.gated_delta_rule_step(q, k, v, g, beta, states, slots, jnp.array([n]))
    ...     print(out)
    [[[4.]]]
    [[[6.]]]
    """
    check = Checker("gated_delta_rule_step")
    arguments = _checked_tokens(check, (q, k, v, g, beta), scale, normalize_qk, implementation)
    k, v = arguments["k"], arguments["v"]
    check.that(k.ndim == 3, "q", "be [tokens, heads, head_dim]", f"shape {k.shape}")
    return _STEP(
        **arguments,
        states=sequences.checked_states(check, states, _state_shape(k, v), wide_dtype(v.dtype)),
        **sequences.checked_ragged(check, v.shape[0], slots, context_lens, query_starts),
        implementation=implementation,
    )


@public(traced=("query_starts",))
def gated_delta_net_step(
    qkv: jax.Array,
    gates: jax.Array,
    log_rates: jax.Array,
    rate_biases: jax.Array,
    states: jax.Array,
    slots: ArrayLike,
    context_lens: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`gated_delta_rule_step` for `nnx.GatedDeltaNet` on one device, with `normalize_qk`.

    `qkv` is `[T, 2·Hk·Dk + Hv·Dv]`. `gates` is `[T, 2·Hv]`: the two projections from which the
    reference's `net_gates` makes `beta` and `g`, in that order.
    """
    check = Checker("GatedDeltaNet")
    _check_key_dim(check, states.shape[2], implementation)
    return _NET_STEP(
        qkv=qkv,
        gates=gates,
        log_rates=log_rates,
        rate_biases=rate_biases,
        states=states,
        **sequences.checked_ragged(check, qkv.shape[0], slots, context_lens, query_starts),
        scale=states.shape[2] ** -0.5,
        normalize_qk=True,
        implementation=implementation,
    )
