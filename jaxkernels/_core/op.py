"""The description of an op, from which every rule of its primitive follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkernels._core import batch, derivatives, lowering
from jaxkernels._core.backends import PLATFORMS
from jaxkernels._core.invocation import OPS, Invocation
from jaxkernels._core.sharding import explicit
from jaxkernels._core.signature import AxesRule, Implementation, Shaped

Shapes = Callable[..., Mapping[str, Shaped | None]]


@dataclass(frozen=True)
class Backward:
    """An op's native backward pass.

    `op` takes the forward operands and results that it lists under the same names, a cotangent
    `<result>_grad` for each result, the forward options, and `wrt`, the operands whose gradients
    are wanted. `gradients` names its result for each operand that it covers; the tangents of the
    others go through the reference.
    """

    op: "Op"
    gradients: Mapping[str, str]
    # Cotangents that are passed as None when they are zero.
    optional: tuple[str, ...] = ()
    # Given the forward call's arguments, the names that this call need not save.
    unneeded: Callable[..., Sequence[str]] | None = None


@dataclass(eq=False)
class Op:
    """A primitive with its rules. Call it with operands and options, all by keyword.

    Every function below takes those same keywords, with None for an absent operand. Options are
    None, bools, ints, floats, strings, or tuples of ints or strings. A call, like the reference,
    returns all of `results` in order, with None for those absent, or the only one bare.
    """

    name: str
    # Axes by name (see `Axes`), or functions of the options that give them. A result with an
    # operand's name is that operand, updated in place.
    operands: Mapping[str, AxesRule]
    results: Mapping[str, AxesRule]
    # The results that are present. This and `reference` also see the shards of a sharded call.
    shapes: Shapes
    reference: Callable[..., Any]
    # Factors that are not simply the greatest common divisor of their axes.
    factor_sizes: Callable[..., Mapping[str, int]] | None = None
    split_tokens: bool = True
    # Without either of these, derivatives come from the reference.
    backward: Backward | None = None
    no_derivative: str | None = None  # the reason, for the error
    # More keywords for the reference, where it carries tangents that `backward` does not cover.
    tangent_options: Mapping[str, Any] = field(default_factory=dict)
    # Takes the back end's name first. Gives extra results that only the kernel sees.
    scratch: Shapes | None = None
    # Takes the back end's name first. Replaces the plain `call_kernel`, on local shards.
    lower: Callable[..., Any] | None = None
    # Operands that a GPU kernel may read while the kernel before it in a sequence is running.
    read_early: tuple[str, ...] = ()
    primitive: Primitive = field(init=False)

    def __post_init__(self) -> None:
        OPS[self.name] = self
        self.primitive = primitive = Primitive(f"jaxkernels_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(explicit.result_avals)
        batching.fancy_primitive_batchers[primitive] = batch.rule
        ad.primitive_jvps[primitive] = derivatives.jvp
        ad.primitive_transposes[primitive] = derivatives.transpose
        mlir.register_lowering(primitive, partial(lowering.rule, None))
        for platform in PLATFORMS:
            mlir.register_lowering(primitive, partial(lowering.rule, platform), platform=platform)

    def __call__(self, *, implementation: Implementation = None, **arguments: Any) -> Any:
        call, arrays = Invocation.split(self, arguments, implementation)
        values = *arrays, *call.results(arrays).values()
        double = any(value.dtype in (np.float64, np.complex128) for value in values)
        if double and implementation == "native":
            raise TypeError(f"{self.name}: the native kernels take no float64")
        arrays = explicit.unify(call, arrays)
        # An op without derivatives stays a primitive, so that differentiating it raises.
        if not double and implementation != "reference":
            results = self.primitive.bind(*arrays, call=call)
        elif self.no_derivative:
            results = self.primitive.bind(*arrays, call=call.using("reference"))
        else:
            results = explicit.reference(call, *arrays)
        return call.pack(arrays, results)

    def call_kernel(self, backend: str, **arguments: Any) -> Any:
        """The bare FFI call, for use in `lower`."""
        call, arrays = Invocation.split(self, arguments, "native")
        return call.pack(arrays, lowering.call_kernel(call, backend, *arrays))

    def result_shapes(self, **arguments: Any) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = self.shapes(**arguments)
        return {
            name: jax.ShapeDtypeStruct(shape.shape, shape.dtype)
            for name in self.results
            if (shape := shapes.get(name)) is not None
        }
