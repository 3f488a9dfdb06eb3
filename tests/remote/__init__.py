"""Runs the handlers and CPU kernels in a process of their own, while JAX stays in this one.

JAXKERNELS_RUNNER is the shell command that starts it. So only our code pays for a sanitiser or for
qemu, and a crash fails one test. Each buffer gets an allocation of exactly its size, whereas in
XLA's arenas AddressSanitizer could not tell one buffer from the next.
"""

import importlib
import os
import sys

import jax

RUNNER = os.environ.get("JAXKERNELS_RUNNER")


def install():
    """Call this before anything imports jaxkernels."""
    assert "jaxkernels" not in sys.modules, "the CPU kernels are registered already"
    jax.config.update("jax_platforms", "cpu")
    try:
        module = importlib.import_module(f"{__name__}._proxy")
    except ModuleNotFoundError:
        sys.exit("JAXKERNELS_RUNNER needs `make proxy` first")
    if not module.ops:
        sys.exit(f"JAXKERNELS_RUNNER={RUNNER} did not start")
    module.best_instruction_set = "baseline"
    sys.modules["jaxkernels._cpu_baseline"] = module
