"""Whether `linear` may round activations to int8, where a call does not say."""

from contextlib import AbstractContextManager

import jax

from jaxkernels._core import Checker

# JAX traces a jitted function anew when this changes.
DEFAULT = jax.make_user_context(True)


def default_allow_int8(allow: bool) -> AbstractContextManager[None]:
    """A context manager that sets the default of `allow_int8` in `linear` and `experts`.

    It also reaches the product in the loss, and calls that you do not make yourself, as in layers
    and whole models. Like `jax.default_matmul_precision`, it holds for this thread, and for jitted
    functions too.

    >>> weight = jk.quantize(jnp.ones((4, 32)), "Q8_0")
    >>> with jk.default_allow_int8(False):
    ...     y = jk.linear(jnp.ones((1, 32)), weight)  # x is not rounded to int8
    """
    return DEFAULT(Checker("default_allow_int8").flag("allow", allow))
