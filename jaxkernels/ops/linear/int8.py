"""Whether `linear` may round activations to int8, where a call does not say."""

from contextlib import AbstractContextManager

import jax

from jaxkernels._core import Checker

# JAX traces a jitted function anew when this changes.
DEFAULT = jax.make_user_context(True)


def default_allow_int8(allow: bool) -> AbstractContextManager[None]:
    """Sets `linear`'s `allow_int8` inside a `with` block, and so reaches layers and whole models.

    Like `jax.default_matmul_precision`, it holds for this thread, and for jitted functions too.
    """
    return DEFAULT(Checker("default_allow_int8").flag("allow", allow))
