"""What `jax.export` needs to know about the kernels."""

import jax

from jaxkernels._core import fused_call
from jaxkernels._core.backends import BACKENDS, TARGET_PREFIX
from jaxkernels._core.description import OPS
from jaxkernels._core.sharding import auto


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts these ops.

    The process that runs the exported program must import the same version of jaxkernels.
    """
    names = sorted(set(OPS).union(*(backend.ops for backend in BACKENDS.values())))
    targets = [auto.TARGET, fused_call.TARGET, *(TARGET_PREFIX + name for name in names)]
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
