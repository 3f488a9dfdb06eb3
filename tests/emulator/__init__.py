"""Runs the GPU kernels on the host, in place of the CPU kernels. See docs/rocm.md."""

import ctypes
import dataclasses
import importlib
import os
import sys

import jax

_VARIANT = os.environ.get("JAXKERNELS_EMULATE") or "0"
# 32 or 64, or 0 for an ordinary run.
LANES = int(_VARIANT.removesuffix("_mutant"))


def install():
    """Call this before anything imports jaxkernels."""
    assert "jaxkernels" not in sys.modules, "the CPU kernels are registered already"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    try:
        module = importlib.import_module(f"{__name__}._emulator{_VARIANT}")
    except ModuleNotFoundError:
        sys.exit(f"JAXKERNELS_EMULATE={_VARIANT} must be 32 or 64, and needs `make emulator` first")
    module.best_instruction_set = "baseline"
    sys.modules["jaxkernels._cpu_baseline"] = module

    from jaxkernels._core.backends import BACKENDS
    from jaxkernels._core.description import OPS

    guard = ctypes.CDLL(module.__file__).jk_guard  # See early.cc.
    read_early = {name: op.read_early for name, op in OPS.items()} | {"emulator_early": ["weight"]}
    for name in read_early.keys() & set(module.ops):
        guard(name.encode(), " ".join(read_early[name]).encode())

    # Under this name, ops lower as they do on a GPU with only the portable kernels.
    detail = f"emulated at {LANES} lanes"
    BACKENDS["cpu"] = dataclasses.replace(BACKENDS["cpu"], name="rocm", detail=detail)
