"""The description of an op, from which every rule of its primitive follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxkernels._core.signature import AxesRule, Shaped

Shapes = Callable[..., Mapping[str, Shaped | None]]


@dataclass(frozen=True)
class Backward:
    """An op's native backward pass.

    `op` takes the forward operands and results that it lists under the same names, a cotangent
    `<result>_grad` for each result, the forward options, and `wrt`, the operands whose gradients
    are wanted. An operand that was updated in place is `<name>` as it came, and `<name>_after` as
    it left. `gradients` names the result for each operand that it covers; the tangents of the
    others go through the reference.
    """

    op: "Description"
    gradients: Mapping[str, str]
    # Cotangents that are passed as None when they are zero.
    optional: tuple[str, ...] = ()
    # Given the forward call's arguments, the names that this call need not save.
    unneeded: Callable[..., Sequence[str]] | None = None
    # Results that are only for `op`, and have no derivative. The forward op may give each when its
    # option `keeps_<name>` is true, which differentiation sees to.
    kept: tuple[str, ...] = ()


@dataclass(eq=False)
class Description:
    """An op's operands, results and functions.

    Every function below takes operands and options by keyword, with None for an absent operand.
    Options are None, bools, ints, floats, strings, or tuples of numbers or strings. The reference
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
    # Operands in which an axis of size 1 stands for any size, and is never copied out to it.
    broadcast: tuple[str, ...] = ()
    # Without either of these, derivatives come from the reference.
    backward: Backward | None = None
    no_derivative: str | None = None  # the reason, for the error
    # More keywords for the reference, where it carries tangents that `backward` does not cover.
    tangent_options: Mapping[str, Any] = field(default_factory=dict)
    # Takes the back end's name first. Gives extra results that only the kernel sees.
    scratch: Shapes | None = None
    # Takes the back end's name first. Replaces the plain `call_kernel`, on local shards.
    lower: Callable[..., Any] | None = None
    # Operands that a GPU kernel may read while the kernel before it in a fused call is running.
    read_early: tuple[str, ...] = ()
    primitive: Primitive = field(init=False)

    def __post_init__(self) -> None:
        OPS[self.name] = self
        self.primitive = Primitive(f"jaxkernels_{self.name}")
        self.primitive.multiple_results = True

    def result_shapes(self, **arguments: Any) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = self.shapes(**arguments)
        return {
            name: jax.ShapeDtypeStruct(shape.shape, shape.dtype)
            for name in self.results
            if (shape := shapes.get(name)) is not None
        }


OPS: dict[str, Description] = {}
