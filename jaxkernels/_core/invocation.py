"""The static half of a call to an op: the one parameter of its primitive."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxkernels._core.description import OPS, Description
from jaxkernels._core.signature import Axes, AxesRule, Implementation, Shaped, Signature

ResultSpecs = tuple[tuple[str, jax.P], ...] | None


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """An op's own functions are written for these rules, whichever the caller has chosen."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclasses.dataclass(frozen=True)
class Invocation:
    """Translates between a primitive's flat lists of arrays and an op's named arguments."""

    op_name: str
    operands: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    implementation: Implementation
    # The Explicit shardings that results must have. Without them, they follow from the operands'.
    result_specs: ResultSpecs = None

    @staticmethod
    def split(
        op: Description, arguments: Mapping[str, Any], implementation: Implementation
    ) -> tuple["Invocation", list[Any]]:
        present = tuple(name for name in op.operands if arguments.get(name) is not None)
        options = tuple(sorted(item for item in arguments.items() if item[0] not in op.operands))
        call = Invocation(op.name, present, options, implementation)
        return call, [arguments[name] for name in present]

    @property
    def op(self) -> Description:
        return OPS[self.op_name]

    def using(self, implementation: Implementation) -> "Invocation":
        return dataclasses.replace(self, implementation=implementation)

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The keywords that the op's functions take."""
        present = dict(zip(self.operands, arrays, strict=True))
        return {**dict.fromkeys(self.op.operands), **present, **dict(self.options)}

    @usual_promotion()
    def results(self, arrays: Sequence[Shaped]) -> dict[str, jax.ShapeDtypeStruct]:
        return self.op.result_shapes(**self.arguments(arrays))

    def pack(self, arrays: Sequence[Shaped], results: Sequence[Any]) -> Any:
        """Flat results, as the op returns them."""
        named = dict(zip(self.results(arrays), results, strict=True))
        packed = tuple(named.get(name) for name in self.op.results)
        return packed if len(packed) > 1 else packed[0]

    def unpack(self, arrays: Sequence[Shaped], packed: Any) -> list[Any]:
        """The results that are present, from what one of the op's functions returned."""
        values = packed if len(self.op.results) > 1 else [packed]
        named = dict(zip(self.op.results, values, strict=True))
        return [named[name] for name in self.results(arrays)]

    def reference(self, *arrays: Any, **more: Any) -> list[Any]:
        @usual_promotion()
        def run(*arrays: Any) -> list[Any]:
            return self.unpack(arrays, self.op.reference(**self.arguments(arrays), **more))

        # Rules may be handed constants that behave as NumPy arrays. Tracing makes them JAX's.
        return jax.jit(run, inline=True)(*arrays)

    def axes(self, rule: AxesRule) -> Axes:
        return Axes.parse(rule if isinstance(rule, str) else rule(**dict(self.options)))

    def signature(self, arrays: Sequence[Shaped]) -> Signature:
        op = self.op
        operands = zip(self.operands, arrays, strict=True)
        return Signature.of(
            {name: (self.axes(op.operands[name]), array) for name, array in operands},
            {name: (self.axes(op.results[name]), r) for name, r in self.results(arrays).items()},
            op.factor_sizes(**self.arguments(arrays)) if op.factor_sizes else {},
            op.split_tokens,
            op.broadcast,
        )

    def to_json(self) -> str:
        return json.dumps((self.op_name, self.operands, self.options, self.implementation))

    @staticmethod
    def from_json(text: str) -> "Invocation":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return Invocation(*frozen(json.loads(text)))

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options)
        return f"({', '.join((*self.operands, *options))})"
