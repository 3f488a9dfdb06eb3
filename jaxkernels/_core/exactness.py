"""The option `exact`, under which a token's result does not depend on the other tokens."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from jaxkernels._core.checks import Checker
from jaxkernels._core.signature import AxesRule, Implementation

# An exact model sets this while it runs, which reaches every op under its layers and adapters.
THROUGHOUT = jax.make_user_context(False)


def checked_exact(
    check: Checker, exact: Any, implementation: Implementation, *dtypes: Any
) -> dict[str, Any]:
    """An op's keywords `exact` and `implementation`. An exact call never falls back to jnp."""
    if not (check.flag("exact", exact) or THROUGHOUT.value):
        return {"exact": None, "implementation": implementation}
    if implementation == "reference":
        refuse(check, "the references, in which XLA chooses the order of the sums")
    if any(dtype == np.float64 for dtype in dtypes):
        refuse(check, "float64, which only the references take")
    return {"exact": True, "implementation": "native"}


def refuse(check: Checker, what: str) -> NoReturn:
    raise ValueError(f"{check.op}: exact=True does not cover {what}")


def refuse_split(check: Checker, what: str, array: jax.Array, axis: int) -> None:
    """For an Explicit mesh. On one with Auto axes, the op's own axes keep it whole."""
    if jax.typeof(array).sharding.spec.partitions[axis] is not None:
        refuse(check, f"tensor parallelism, and devices split {what}")


def whole_if_exact(factor: str, rule: AxesRule) -> Callable[..., str]:
    """The axes of `rule`, but devices may not split `factor` in an exact call."""

    def axes(**options: Any) -> str:
        text = rule if isinstance(rule, str) else rule(**options)
        return (
            text.replace(f" | {factor}", "").replace(factor, "_") if options.get("exact") else text
        )

    return axes
