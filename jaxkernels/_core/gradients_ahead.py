"""A primitive for a scalar whose gradients are cheapest to form together with its value.

Its JVP is the sum of those gradients times the tangents, so the backward pass only scales them.
Under every other transformation it is the plain function.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkernels._core.invocation import usual_promotion
from jaxkernels._core.sharding import explicit

WithGradients = Callable[..., tuple[jax.Array, Mapping[str, jax.Array]]]


@dataclass(frozen=True)
class _Scalar:
    function: Callable[..., jax.Array]
    with_gradients: WithGradients
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(self.options, **dict(zip(self.names, map(jnp.asarray, arrays), strict=True)))

    @usual_promotion()
    def value(self, *arrays: Any) -> jax.Array:
        return self.function(**self.arguments(arrays))

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(self.names)})"


def gradients_ahead(
    function: Callable[..., jax.Array], with_gradients: WithGradients, **arguments: Any
) -> jax.Array:
    """`function(**arguments)`. `with_gradients` also takes `wrt`, the names of some arguments,
    and gives the same value and its gradient in each of those."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, jax.Array)}
    options = tuple(item for item in arguments.items() if item[0] not in arrays)
    scalar = _Scalar(function, with_gradients, tuple(arrays), options)
    return _scalar_p.bind(*explicit.vary_alike(list(arrays.values())), scalar=scalar)


@usual_promotion()
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, scalar: _Scalar) -> tuple[Any, Any]:
    live = {n: t for n, t in zip(scalar.names, tangents, strict=True) if type(t) is not ad.Zero}
    value, gradients = scalar.with_gradients(**scalar.arguments(primals), wrt=tuple(live))
    terms = [jnp.sum(gradients[name] * t.astype(value.dtype)) for name, t in live.items()]
    return value, sum(terms[1:], terms[0])


def _batch(axis_data: Any, arrays: Sequence[Any], dims: Sequence[Any], *, scalar: _Scalar) -> Any:
    if all(dim is None for dim in dims):
        return _scalar_p.bind(*arrays, scalar=scalar), None
    arrays = explicit.mapped_axis_first(axis_data.explicit_mesh_axis, arrays, dims)
    return jax.vmap(scalar.value, tuple(None if dim is None else 0 for dim in dims))(*arrays), 0


_scalar_p = Primitive("jaxkernels_gradients_ahead")
_scalar_p.def_impl(partial(xla.apply_primitive, _scalar_p))
_scalar_p.def_abstract_eval(
    lambda *avals, scalar: jax.make_jaxpr(scalar.value)(*avals).out_avals[0]
)
ad.primitive_jvps[_scalar_p] = _jvp
batching.fancy_primitive_batchers[_scalar_p] = _batch
mlir.register_lowering(
    _scalar_p, mlir.lower_fun(lambda *arrays, scalar: scalar.value(*arrays), False)
)
