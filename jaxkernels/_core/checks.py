"""Argument checks, whose errors say what was wrong and what would be right."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._core import integers

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_LARGEST = float(np.finfo(np.float32).max)


def kind_of(value: Any) -> str:
    """For an error message, where a tracer's class would mean nothing."""
    return "an array" if isinstance(value, jax.Array) else type(value).__name__


class Checker:
    """Checks one op's arguments. Each error names the op, the argument, what it must be and is."""

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(
        self, name: str, expected: str, got: Any, error: type[Exception] = ValueError
    ) -> NoReturn:
        raise error(f"{self.op}: {name} must {expected}, got {got}")

    def that(self, condition: bool, name: str, expected: str, got: Any) -> None:
        if not condition:
            self.fail(name, expected, got)

    def kernel_limit(
        self, condition: bool, name: str, expected: str, got: Any, implementation: str | None
    ) -> None:
        """A size that only the reference takes. That is far slower, so callers must ask for it."""
        is_allowed = condition or implementation == "reference"
        self.that(is_allowed, name, f'{expected}, unless implementation="reference"', got)

    def array(self, name: str, value: Any) -> jax.Array:
        # As in jax.numpy, an NNX variable stands for its array.
        unwrap = getattr(value, "__jax_array__", None)
        inner = value if unwrap is None else unwrap()
        if not isinstance(inner, jax.Array | np.ndarray | np.generic | numbers.Number):
            self.fail(name, "be an array", type(value).__name__, TypeError)
        return jnp.asarray(inner)

    def floats(self, name: str, value: Any, *, min_rank: int = 0, dtype: Any = None) -> jax.Array:
        """An activation, weight or table; of `dtype`, if that is given."""
        array = self.array(name, value)
        self.float_dtype(name, array.dtype)
        if dtype is not None and array.dtype != dtype:
            self.fail(name, f"be {np.dtype(dtype)} like the others", array.dtype, TypeError)
        self.that(array.ndim >= min_rank, name, f"have at least {min_rank} axes", array.shape)
        return array

    def reals(self, name: str, value: Any, dtype: Any, shape: Sequence[int]) -> jax.Array:
        """Floats or integers, as `dtype` and broadcast to `shape`: an option for each token."""
        array = self.array(name, value)
        if not jnp.isdtype(array.dtype, ("real floating", "integral")):
            self.fail(name, "be real", array.dtype, TypeError)
        return self.broadcast(name, array.astype(dtype), shape)

    def dtype(self, name: str, value: Any) -> np.dtype:
        if value is not None:  # which NumPy takes for float64
            with contextlib.suppress(TypeError):
                return np.dtype(value)
        self.fail(name, "be a dtype", repr(value), TypeError)

    def float_dtype(self, name: str, value: Any) -> np.dtype:
        dtype = self.dtype(name, value)
        if dtype not in FLOAT_DTYPES:
            self.fail(name, "be float32, bfloat16 or float16", dtype, TypeError)
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    def shape(self, name: str, array: Any, expected: Sequence[int]) -> None:
        self.that(
            array.shape == tuple(expected), name, f"have shape {tuple(expected)}", array.shape
        )

    def matching(self, name: str, value: Any, other: jax.Array) -> jax.Array:
        """An activation with the shape and type of `other`."""
        array = self.floats(name, value, dtype=other.dtype)
        self.shape(name, array, other.shape)
        return array

    def weight(self, name: str, value: Any, width: int) -> jax.Array | None:
        """An optional `[width]` vector, of any float type."""
        if value is None:
            return None
        array = self.floats(name, value)
        self.shape(name, array, (width,))
        return array

    def indices(self, name: str, value: Any) -> jax.Array:
        """Integers as int32. One that does not fit stays out of range."""
        array = self.array(name, integers.saturate_indices(value))
        if not jnp.issubdtype(array.dtype, jnp.integer):
            self.fail(name, "be integers", array.dtype, TypeError)
        return integers.saturated(array)

    def labels(self, name: str, value: Any, shape: Sequence[int]) -> jax.Array | None:
        """Optional segment ids, of any integer type or boolean, as int32 of this shape.

        The numbers may change, but two in a row of the last axis are equal only if they were.
        """
        if value is None:
            return None
        array = self.array(name, integers.renumber_labels(value))
        if not jnp.isdtype(array.dtype, ("integral", "bool")):
            self.fail(name, "be integers or booleans", array.dtype, TypeError)
        array = integers.ranks(array) if array.dtype.itemsize == 8 else array.astype(jnp.int32)
        return self.broadcast(name, array, shape)

    def broadcast(self, name: str, array: jax.Array, shape: Sequence[int]) -> jax.Array:
        fits = array.ndim <= len(shape) and all(
            have in (1, want) for have, want in zip(array.shape[::-1], shape[::-1], strict=False)
        )
        self.that(fits, name, f"broadcast to {tuple(shape)}", f"shape {array.shape}")
        return jnp.broadcast_to(array, tuple(shape))

    def number(self, name: str, value: Any, *, minimum: float = -math.inf) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            self.fail(name, "be a Python number", repr(value), TypeError)
        self.that(math.fabs(value) <= _LARGEST, name, "be finite in float32", value)
        self.that(float(value) >= minimum, name, f"be at least {minimum}", value)
        return float(value)

    def positive(self, name: str, value: Any) -> float:
        self.that(self.number(name, value) > 0, name, "be positive", value)
        return float(value)

    def integer(self, name: str, value: Any, *, minimum: int = 1) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            self.fail(name, "be a Python integer", repr(value), TypeError)
        self.that(int(value) >= minimum, name, f"be at least {minimum}", value)
        return int(value)

    def choice(self, name: str, value: Any, choices: Sequence[Any]) -> Any:
        self.that(value in choices, name, f"be one of {tuple(choices)}", repr(value))
        return value

    def flag(self, name: str, value: Any) -> bool:
        return bool(self.choice(name, value, (False, True)))

    def implementation(self, value: Any) -> None:
        self.choice("implementation", value, ("native", "reference", None))

    def pair(self, name: str, value: Any, meaning: str) -> Sequence[Any]:
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        shown = jax.tree.map(lambda item: getattr(item, "shape", item), value)
        self.that(is_pair, name, f"be a pair {meaning}", shown)
        return value
