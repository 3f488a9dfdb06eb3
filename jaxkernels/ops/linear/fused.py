"""One kernel for a product, the norm before it, and the activation or residual after it.

It is for a few tokens on one device, where a launch costs as much as the work around the product.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import Op, Shaped
from jaxkernels.ops.linear import product
from jaxkernels.ops.linear.weights import weight_axes, weight_shape
from jaxkernels.ops.rms_norm import rms_norm
from jaxkernels.ops.swiglu import gated
from jaxkernels.reference import rms_norm as norm_reference
from jaxkernels.reference import swiglu as swiglu_reference
from jaxkernels.reference.precision import round_to, widen

_MAX_FUSED_TOKENS = 256  # a large batch of decoding sequences
_MAX_NORMED_TOKENS = 32  # for a quantised weight: the kernel's kGpuFewTokens
# On Hopper, a larger quantised weight with more tokens goes faster through a kernel with no norm.
_HOPPER_NORMED_VALUES, _HOPPER_NORMED_TOKENS = 2**23, 16
_FUSION = ("norm", "eps", "norm_offset", "activation", "residual")


def has_kernel(x: Shaped, weight: Any, **planes: Any) -> bool:
    """Whether the fused kernel suits these sizes. Otherwise a GPU's GEMM is faster."""
    tokens, (rows, width) = product.tokens_of(x), weight_shape(weight, **planes)
    if jax.export.is_symbolic_dim(tokens) or not tokens * rows * width:
        return False
    if planes.get("exact"):
        return width == x.shape[-1] and tokens <= _MAX_FUSED_TOKENS
    if planes["transposed"]:
        return False
    if weight is None:
        return width == x.shape[-1] and tokens <= min(product.quantized_tokens(), _MAX_FUSED_TOKENS)
    return tokens <= product.dense_tokens(x, weight)


def _shapes(x: Shaped, activation: Any, dtype: str, **weight: Any) -> Any:
    outputs = weight_shape(**weight)[0] // (2 if activation else 1)
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], outputs), dtype)}


def _reference(
    x: jax.Array,
    norm: Any,
    eps: float,
    norm_offset: float,
    activation: Any,
    residual: Any,
    dtype: str,
    multiply: Callable[..., jax.Array] = product.plain_reference,
    **factors: Any,
) -> jax.Array:
    if norm is not None:
        x = norm_reference.rms_norm(x, norm, eps, norm_offset)
    y = multiply(x=x, dtype="float32", **factors)
    if activation:
        gate, up = jnp.split(round_to(y, dtype), 2, -1)
        return swiglu_reference.activate(gate, up, activation)
    return (y if residual is None else y + widen(residual)).astype(dtype)


def _scratch(backend: str, x: Shaped, norm: Any, activation: Any, **rest: Any) -> Any:
    if backend != "cpu":
        return {}
    halves = product.shapes(x, **rest)["y"] if activation else None
    normed = None if norm is None else x
    return {**product.scratch(backend, x, **rest), "normed": normed, "halves": halves}


def _fuses_norm(x: Shaped, norm: Shaped, qtype: str | None, **rest: Any) -> bool:
    """Whether the kernel takes the norm too. Otherwise `rms_norm` runs first."""
    if rest.get("exact"):  # A kernel with the norm in it rounds at other places.
        return False
    if product.tokens_of(x) == 1 and (qtype is None or product.rounds_to_int8("cuda", x, **rest)):
        return True
    if qtype is None:
        return x.dtype == norm.dtype == jnp.bfloat16
    is_large = math.prod(weight_shape(qtype=qtype, **rest)) > _HOPPER_NORMED_VALUES
    most = _HOPPER_NORMED_TOKENS if is_large and product.has_fast_gemm() else _MAX_NORMED_TOKENS
    return x.dtype == jnp.bfloat16 and product.tokens_of(x) <= most


def _lower(backend: str, **arguments: Any) -> jax.Array:
    x, norm = arguments["x"], arguments["norm"]
    fused = has_kernel(**arguments)
    if norm is not None and not (fused and _fuses_norm(**arguments)):
        options = {"eps": arguments["eps"], "weight_offset": arguments["norm_offset"]}
        arguments.update(x=rms_norm(x, norm, **options, implementation="native"), norm=None)
    if fused:
        return LINEAR_FUSED.call_kernel(
            backend, **arguments | product.for_kernel(backend, **arguments)
        )
    # Since `linear` chose this op, `vmap` has added too many tokens for its kernel.
    fusion = {name: arguments.pop(name) for name in _FUSION}
    y = product.lower(backend, **arguments)
    y = gated(y, fusion["activation"], 1, "native") if fusion["activation"] else y
    return y if fusion["residual"] is None else y + fusion["residual"]


LINEAR_FUSED = Op(
    "linear_fused",
    operands={"x": "... _", **weight_axes("_", "_"), "bias": "_", "norm": "_", "residual": "... _"},
    results={"y": "... _"},
    shapes=_shapes,
    reference=_reference,
    # The product's own backward pass saves a quantised weight as it is.
    tangent_options={"multiply": product.LINEAR},
    scratch=_scratch,
    lower=_lower,
    read_early=product.WEIGHT_OPERANDS,
)
