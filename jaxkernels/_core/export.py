"""What `jax.export` needs to know about the kernels."""

import jax

from jaxkernels._core import fused_call
from jaxkernels._core.backends import BACKENDS, TARGET_PREFIX
from jaxkernels._core.description import OPS
from jaxkernels._core.sharding import auto


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The list of `disabled_checks` with which `jax.export.export` accepts these ops.

    JAX refuses to export a custom call that it does not know, unless it is told to. The process
    that runs the exported program must import the same version of jaxkernels.

    >>> export = jax.export.export(jax.jit(jk.rms_norm), disabled_checks=jk.export_checks())
    >>> export(jax.ShapeDtypeStruct((2, 8), jnp.float32)).out_avals[0].shape
    (2, 8)
    """
    names = sorted(set(OPS).union(*(backend.ops for backend in BACKENDS.values())))
    targets = [auto.TARGET, fused_call.TARGET, *(TARGET_PREFIX + name for name in names)]
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
