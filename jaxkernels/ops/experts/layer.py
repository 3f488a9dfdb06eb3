"""The ops behind `experts`, and their lowering to grouped products.

A stack is one product's matrices, `[E, out, in]`. Its operands are those of `linear`'s weight, with
the product's name in front. A row is one token's use of one expert, so rows are `[..., K]`.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import Backward, Op, Shaped, like
from jaxkernels.arrays.block_formats import Planes
from jaxkernels.ops.experts.grouped import Groups, combine
from jaxkernels.ops.linear.product import product_dtype
from jaxkernels.ops.linear.weights import as_dense, weight_shape
from jaxkernels.reference.experts import experts as reference
from jaxkernels.reference.linear.linear import matmul
from jaxkernels.reference.precision import gradients, wide_dtype, widen
from jaxkernels.reference.swiglu import swiglu

Arguments = dict[str, Any]

_ARRAYS = ("weight", *Planes._fields)
_DIFFERENTIABLE = (
    "x",
    "weights",
    "gate_up_weight",
    "down_weight",
    "gate_up_bias",
    "down_bias",
    "residual",
)
_BIAS_COLUMNS = 8  # the narrowest factor that a GPU multiplies at full speed


def _stack(name: str, arguments: Arguments) -> Arguments:
    return {key: arguments[f"{name}_{key}"] for key in (*_ARRAYS, "qtype", "int8")}


def _sizes(arguments: Arguments) -> tuple[int, int]:
    """The experts that this device has, and the width of its part of each."""
    stack = _stack("gate_up", arguments)
    matrices = stack["codes"] if stack["qtype"] else stack["weight"]
    return matrices.shape[0], weight_shape(**stack)[0] // 2


def _shapes(x: Shaped, ids: Shaped, dtype: str, keeps_halves: bool, **arguments: Any) -> Any:
    halves = like(x, shape=(*ids.shape, 2 * _sizes(arguments)[1]))
    # Each device would have the rows of its own experts only.
    is_kept = keeps_halves and arguments["numbers"] is None
    return {"y": like(x, dtype=dtype), "halves": halves if is_kept else None}


def _factor_sizes(half: int, **arguments: Any) -> dict[str, int]:
    downs = [array.shape[2] for key in _ARRAYS if (array := arguments[f"down_{key}"]) is not None]
    count, width = _sizes(arguments)
    is_padded = weight_shape(**_stack("down", arguments))[1] != width
    packings = 1 if is_padded else math.gcd(width // half, *downs)
    return {"E": 1 if arguments["numbers"] is None else count, "F": packings}


def _own_ids(ids: jax.Array, numbers: jax.Array | None, experts: int, **_: Any) -> jax.Array:
    """`numbers` names this device's experts. Another's becomes -1, and a bad id stays bad."""
    if numbers is None:
        return ids
    own = ids - numbers[0]
    is_own, is_good = (own >= 0) & (own < len(numbers)), (ids >= -1) & (ids < experts)
    return jnp.where(is_good, jnp.where(is_own, own, -1), -2)


def _bias_share(arguments: Arguments) -> float:
    """Devices that split the width each add their share of the second bias."""
    return _sizes(arguments)[1] / arguments["width"] if arguments["width"] else 1.0


def _reference(**arguments: Any) -> tuple[jax.Array, jax.Array]:
    x, count = arguments["x"], _sizes(arguments)[0]

    def multiply(name: str, share: float, rows: jax.Array, ids: jax.Array) -> jax.Array:
        stack, bias = _stack(name, arguments), arguments[f"{name}_bias"]

        def matrices(chosen: jax.Array) -> jax.Array:
            taken = {key: stack[key][chosen] for key in _ARRAYS if stack[key] is not None}
            return as_dense(product_dtype(x), **stack | taken)

        rows = reference.fitted(rows, weight_shape(**stack)[1])
        y = reference.grouped_product(rows, ids, matrices, count)
        if bias is None:
            return y
        biases = widen(bias).at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return y + biases * share

    y, halves = reference.experts(
        x,
        _own_ids(**arguments),
        arguments["weights"],
        partial(multiply, "gate_up", 1.0),
        partial(multiply, "down", _bias_share(arguments)),
        count,
        arguments["activation"],
        arguments["half"],
    )
    residual = arguments.get("residual")
    return (y if residual is None else y + residual).astype(arguments["dtype"]), halves


def _is_empty(arguments: Arguments) -> bool:
    return 0 in (*arguments["x"].shape, *arguments["ids"].shape, *_sizes(arguments))


def _lower(backend: str, **arguments: Any) -> tuple[jax.Array, jax.Array | None]:
    if _is_empty(arguments):
        return _reference(**arguments)
    x, ids, count = arguments["x"], _own_ids(**arguments), _sizes(arguments)[0]
    if math.prod(x.shape[:-1]) == 1:  # One token's rows share no weights, so need no sorting.
        groups = Groups(backend, count, ids.shape, ids=ids)
    else:
        groups = Groups.sorted(backend, count, ids)
    groups = groups._replace(exact=arguments.get("exact"))
    first = groups.product(
        x,
        _stack("gate_up", arguments),
        x.dtype,
        bias=arguments["gate_up_bias"],
        gating={name: arguments[name] for name in ("activation", "half")},
        keeps_halves=_shapes(**arguments)["halves"] is not None,
    )
    rows = groups.product(
        first["hidden"],
        _stack("down", arguments),
        x.dtype,
        bias=arguments["down_bias"],
        bias_share=_bias_share(arguments),
    )["y"]
    return combine(
        rows, ids, count, arguments["dtype"], arguments["weights"], arguments["residual"]
    ), first.get("y")


def _backward_reference(y_grad: jax.Array, wrt: tuple[str, ...], **arguments: Any) -> Any:
    wide = wide_dtype(arguments["x"].dtype)
    arguments.update(x=arguments["x"].astype(wide), dtype=wide.name)
    primals = {name: arguments[name] for name in wrt}
    return gradients(lambda primals: _reference(**arguments | primals)[0], y_grad, primals)[0]


def _native_gradients(
    backend: str, y_grad: jax.Array, wrt: tuple[str, ...], **arguments: Any
) -> Any:
    x, ids, (count, width) = arguments["x"], _own_ids(**arguments), _sizes(arguments)
    groups, y_grad = Groups.sorted(backend, count, ids), y_grad.astype(x.dtype)
    gate_up, down = _stack("gate_up", arguments), _stack("down", arguments)
    halves, weights = arguments["halves"], widen(arguments["weights"])[..., None]
    if halves is None:
        halves = groups.product(x, gate_up, x.dtype, bias=arguments["gate_up_bias"])["y"]

    # A weight's gradient is y_grad · (down · hidden), which is also (y_grad · down) · hidden.
    pulled = groups.product(y_grad, down, x.dtype, transposed=True)["y"]
    pulled = widen(reference.fitted(pulled, width))
    activate = partial(
        swiglu, up=None, gate="first", width=arguments["half"], activation=arguments["activation"]
    )
    hidden, pull_back = jax.vjp(activate, widen(halves))
    halves_grad = pull_back(pulled * weights)[0].astype(x.dtype)

    def x_grad() -> jax.Array:
        rows = groups.product(halves_grad, gate_up, x.dtype, transposed=True)["y"]
        return reference.fitted(combine(rows, ids, count, x.dtype), x.shape[-1])

    def weights_grad() -> jax.Array:
        total = (pulled * hidden).sum(-1)
        if arguments["down_bias"] is not None:
            biases = matmul(y_grad, arguments["down_bias"], (-1, -1)) * _bias_share(arguments)
            total += jnp.take_along_axis(biases, ids, -1, mode="clip")
        return jnp.where((ids >= 0) & (ids < count), total, 0)

    def summed(rows: jax.Array, factors: Any) -> jax.Array:
        columns = jnp.broadcast_to(factors, (*ids.shape, _BIAS_COLUMNS)).astype(x.dtype)
        return groups.outer(rows, columns, jnp.float32)[..., 0]

    makers = {
        "x": x_grad,
        "weights": weights_grad,
        "gate_up_weight": lambda: groups.outer(halves_grad, x, gate_up["weight"].dtype),
        "down_weight": lambda: groups.outer(
            y_grad, (hidden * weights).astype(x.dtype), down["weight"].dtype
        ),
        "gate_up_bias": lambda: summed(halves_grad, 1),
        "down_bias": lambda: summed(y_grad, weights) * _bias_share(arguments),
    }
    return {name: makers[name]() for name in wrt}


def _backward_shapes(y_grad: Shaped, wrt: tuple[str, ...], **arguments: Any) -> Any:
    return {f"{name}_grad": arguments.get(name, y_grad) for name in wrt}


def _gradients(backend: str | None, wrt: tuple[str, ...], **arguments: Any) -> tuple[Any, ...]:
    factors = tuple(name for name in wrt if name != "residual")
    if backend is None or _is_empty(arguments):
        found = _backward_reference(wrt=factors, **arguments)
    else:
        found = _native_gradients(backend, wrt=factors, **arguments)
    found = {name: gradient.astype(arguments[name].dtype) for name, gradient in found.items()}
    found["residual"] = arguments["y_grad"]
    return tuple(found[name] if name in wrt else None for name in _DIFFERENTIABLE)


_OPERANDS = {
    "x": "... _",
    "ids": "... _",
    "weights": "... _",
    "gate_up_weight": "E F _",
    **{f"gate_up_{plane}": "E F _ _" for plane in Planes._fields},
    "down_weight": "E _ F",
    **{f"down_{plane}": "E _ F _" for plane in Planes._fields},
    "gate_up_bias": "E F",
    "down_bias": "E _",
    "numbers": "E",  # `arange(E)`, if devices may split the experts
}

_BACKWARD = Op(
    "experts_backward",
    operands={"y_grad": "... _", "halves": "... _ F", **_OPERANDS},
    results={
        "x_grad": "... _ | E F",
        "weights_grad": "... _ | E F",
        "gate_up_weight_grad": "E F _ | ...",
        "down_weight_grad": "E _ F | ...",
        "gate_up_bias_grad": "E F | ...",
        "down_bias_grad": "E _ | ... F",
        "residual_grad": "... _",
    },
    shapes=_backward_shapes,
    reference=partial(_gradients, None),
    factor_sizes=_factor_sizes,
    lower=_gradients,
)

EXPERTS = Op(
    "experts",
    operands=_OPERANDS | {"residual": "... _"},  # which is absent if devices may sum the result
    results={"y": "... _ | E F", "halves": "... _ F"},
    shapes=_shapes,
    reference=_reference,
    factor_sizes=_factor_sizes,
    backward=Backward(
        _BACKWARD, {name: f"{name}_grad" for name in _DIFFERENTIABLE}, kept=("halves",)
    ),
    lower=_lower,
)
