"""Derivative rules, on primitives alone.

An op's JVP binds `tangent_p`, which is linear in the tangents. Evaluated, that is the transpose of
the backward op's reference; transposed, it is the backward op's kernel. All else, higher
derivatives included, differentiates a reference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkernels._core.dispatch import dispatch
from jaxkernels._core.invocation import Invocation
from jaxkernels._core.sharding import explicit
from jaxkernels._core.sharding.explicit import ListFunction


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _zero_tangent(value: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _has_derivative(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and dtype.itemsize > 1


def _of_some(function: ListFunction, arrays: Sequence[Any], chosen: Sequence[int]) -> ListFunction:
    """`function` of the chosen arguments, with the others fixed."""

    def of_chosen(*values: Any) -> list[Any]:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(i, array) for i, array in enumerate(arrays)))

    return of_chosen


def _push_forward(function: ListFunction, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    live = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]
    moved = _of_some(function, primals, live)
    return jax.jvp(moved, [primals[i] for i in live], [tangents[i] for i in live])[1]


def _refuse(*_: Any, call: Invocation) -> NoReturn:
    raise TypeError(f"{call.op_name} has no derivative: {call.op.no_derivative}")


# The identity, for operands on their way to the reference of an op with no derivative.
refusal_p = Primitive("jaxkernels_no_derivative")
refusal_p.def_impl(lambda x, call: x)
refusal_p.def_abstract_eval(lambda x, call: x)
ad.primitive_jvps[refusal_p] = _refuse
batching.defvectorized(refusal_p)
mlir.register_lowering(refusal_p, lambda ctx, x, call: [x])


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: Invocation
) -> tuple[list[Any], list[Any]]:
    op, backward = call.op, call.op.backward
    if op.no_derivative:
        _refuse(call=call)
    kept, names = backward.kept if backward else (), list(call.results(primals))
    options = dict(call.options) | {f"keeps_{name}": True for name in kept}
    keeping = replace(call, options=tuple(options.items()))
    made = dict(
        zip(keeping.results(primals), op.primitive.bind(*primals, call=keeping), strict=True)
    )
    results = [made[name] for name in names]
    totals: list[Any] = [_zero_tangent(result) for result in results]
    smooth = [i for i, n in enumerate(names) if _has_derivative(made[n].dtype) and n not in kept]

    live = {n: t for n, t in zip(call.operands, tangents, strict=True) if not _is_zero(t)}
    covered = {n: t for n, t in live.items() if backward and n in backward.gradients}
    if backward and covered:
        arguments = call.arguments(primals)
        unneeded = backward.unneeded(**arguments) if backward.unneeded else ()
        outcomes = [f"{name}_after" if name in call.operands else name for name in made]
        values = zip([*call.operands, *outcomes], [*primals, *made.values()], strict=True)
        saved = {n: v for n, v in values if n in backward.op.operands and n not in unneeded}
        outputs = tuple((names[i], totals[i].aval) for i in smooth)
        inputs = tuple((name, jax.typeof(arguments[name]).sharding.spec) for name in covered)
        linear = _Linearized(call, tuple(saved), inputs, outputs)
        parts = tangent_p.bind(*saved.values(), *covered.values(), linear=linear)
        for i, part in zip(smooth, parts, strict=True):
            totals[i] = part
    if smooth and len(covered) < len(live):
        others = [
            _zero_tangent(primal) if name in covered else tangent
            for name, primal, tangent in zip(call.operands, primals, tangents, strict=True)
        ]
        reference = partial(explicit.reference, call, **op.tangent_options)
        parts = _push_forward(reference, primals, others)
        for i in smooth:
            totals[i] = ad.add_tangents(totals[i], parts[i])
    return results, totals


def transpose(cotangents: Sequence[Any], *arrays: Any, call: Invocation) -> list[Any]:
    """For an op that is itself linear in some operands, as every backward op is."""
    linear = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    function = _of_some(partial(explicit.reference, call), arrays, linear)
    pull_back = jax.vjp(function, *(ad.zeros_like_aval(arrays[i].aval) for i in linear))[1]
    gradients = dict(
        zip(linear, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True)
    )
    return [gradients.get(i) for i in range(len(arrays))]


@dataclass(frozen=True)
class _Linearized:
    """An op's derivative at a point. `tangent_p` takes the saved values, then the tangents."""

    call: Invocation
    saved: tuple[str, ...]
    inputs: tuple[tuple[str, jax.P], ...]
    outputs: tuple[tuple[str, ShapedArray], ...]

    @property
    def wrt(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.inputs)

    def pull_back(
        self, saved: Sequence[Any], cotangents: Sequence[Any], implementation: Any
    ) -> list[Any]:
        backward = self.call.op.backward
        assert backward is not None
        arguments = dict(
            self.call.options, wrt=self.wrt, **dict(zip(self.saved, saved, strict=True))
        )
        for (name, _), cotangent in zip(self.outputs, cotangents, strict=True):
            if not (_is_zero(cotangent) and f"{name}_grad" in backward.optional):
                arguments[f"{name}_grad"] = ad.instantiate_zeros(cotangent)
        # A gradient is sharded as its operand is. That of a `reduced` one is `unreduced`.
        wanted = [(backward.gradients[name], spec.to_ct_spec()) for name, spec in self.inputs]
        # With Auto axes, XLA's partitioner completes every sum.
        mesh = explicit.mesh_of([*saved, *(aval for _, aval in self.outputs)])
        specs = {n: jax.P(*spec.partitions) if mesh.auto_axes else spec for n, spec in wanted}
        packed = dispatch(backward.op, arguments, implementation, tuple(specs.items()))
        results = packed if len(backward.op.results) > 1 else [packed]
        named = dict(zip(backward.op.results, results, strict=True))
        return [explicit.reshard(named[name], mesh, spec) for name, spec in wanted]

    def evaluate(self, *arrays: Any) -> list[Any]:
        saved, tangents = arrays[: len(self.saved)], arrays[len(self.saved) :]
        origin = [ad.zeros_like_aval(aval) for _, aval in self.outputs]
        gradients, push = jax.vjp(lambda c: self.pull_back(saved, c, "reference"), origin)
        return push([t.astype(g.dtype) for t, g in zip(tangents, gradients, strict=True)])[0]

    def __repr__(self) -> str:
        return f"{self.call.op_name}{self.call} in {', '.join(self.wrt)}"


def _tangent_transpose(cotangents: Sequence[Any], *arrays: Any, linear: _Linearized) -> list[Any]:
    saved, tangents = arrays[: len(linear.saved)], arrays[len(linear.saved) :]
    if all(map(_is_zero, cotangents)):
        return [None] * len(arrays)
    gradients = linear.pull_back(saved, cotangents, linear.call.implementation)
    return [None] * len(saved) + [
        gradient.astype(tangent.aval.dtype) if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in zip(gradients, tangents, strict=True)
    ]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: _Linearized) -> Any:
    results = tangent_p.bind(*primals, linear=linear)
    return results, _push_forward(linear.evaluate, primals, tangents)


def _tangent_batch(
    axis_data: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, linear: _Linearized
) -> Any:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*arrays, linear=linear), [None] * len(linear.outputs)
    arrays = explicit.mapped_axis_first(axis_data.explicit_mesh_axis, arrays, dims)
    in_axes = tuple(None if dim is None else 0 for dim in dims)
    return jax.vmap(linear.evaluate, in_axes)(*arrays), [0] * len(linear.outputs)


tangent_p = Primitive("jaxkernels_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(partial(xla.apply_primitive, tangent_p))
tangent_p.def_abstract_eval(lambda *_, linear: [aval for _, aval in linear.outputs])
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
mlir.register_lowering(
    tangent_p, mlir.lower_fun(lambda *arrays, linear: linear.evaluate(*arrays), True)
)
