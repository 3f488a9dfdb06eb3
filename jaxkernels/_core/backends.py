"""Loads the compiled back ends and registers their handlers with XLA."""

import contextlib
import functools
import importlib
import os
import pkgutil
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import jax
import jaxlib

from jaxkernels._core import gpus

TARGET_PREFIX = "jaxkernels_"
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
PLATFORMS = tuple(_XLA_PLATFORMS)
# For each version of CUDA that the kernels can be built with.
_OLDEST_DRIVERS = {12: "525 or later", 13: "580 or later"}
# Sizes that kernels fix, from their JK_CONSTANT lines. Every back end has the same, and with none
# loaded this is empty: read it only in an op's `scratch` and `lower`.
CONSTANTS: dict[str, int] = {}


@dataclass(frozen=True)
class Backend:
    """One back end. `detail` is what it was built for, or why it did not load and what to do."""

    name: str
    loaded: bool
    detail: str
    ops: frozenset[str] = frozenset()


# In a checkout, Python finds the sources first, but the compiled modules are in site-packages.
_package = sys.modules["jaxkernels"]
_package.__path__ = pkgutil.extend_path(_package.__path__, _package.__name__)


def _import(module: str) -> ModuleType:
    return importlib.import_module(f"jaxkernels.{module}")


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, from the narrowest."""
    best = _import("_cpu_baseline").best_instruction_set
    return _INSTRUCTION_SETS[: _INSTRUCTION_SETS.index(best) + 1]


def _import_cpu() -> tuple[ModuleType, str]:
    cap = os.environ.get("JAXKERNELS_CPU_ISA") or _INSTRUCTION_SETS[-1]
    if cap not in _INSTRUCTION_SETS:
        raise ValueError(f"JAXKERNELS_CPU_ISA must be one of {_INSTRUCTION_SETS}, got {cap!r}")
    chosen = min(cap, instruction_sets()[-1], key=_INSTRUCTION_SETS.index)
    is_arm = platform.machine() in ("aarch64", "arm64")
    return _import(f"_cpu_{chosen}"), "neon" if is_arm else chosen


@functools.cache
def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _driver_is_too_old(driver: tuple[int, int], runtime: int, build: str) -> str:
    major, minor = driver
    problem = f"the NVIDIA driver is too old: it has CUDA {major}.{minor}, and this build needs"
    remedy = f"update the driver to {_OLDEST_DRIVERS.get(runtime, 'a version for it')}"
    if major in _OLDEST_DRIVERS:
        remedy += f", or install the CUDA {major} toolkit and {build}"
    return f"{problem} CUDA {runtime}; {remedy}"


def _load(name: str) -> Backend:
    wanted = "cpu" if name == "cpu" else f"cpu,{name}"
    build = f"run `JAXKERNELS_BACKENDS={wanted} pip install .` in a clone"
    try:
        module, detail = _import_cpu() if name == "cpu" else (_import(f"_{name}"), "")
    except ModuleNotFoundError:
        return Backend(name, False, f"it was not built; install its compiler and {build}")
    except ImportError as error:
        remedy = "reinstall jaxkernels on this machine"
        return Backend(name, False, f"its import failed ({error}); {remedy}")
    # Registering a handler that is newer than jaxlib would break JAX's own start-up.
    if module.ffi_version > _jaxlib_ffi_version():
        problem = f"it was built for a newer jaxlib than {jaxlib.__version__}"
        return Backend(name, False, f"{problem}; upgrade jaxlib, or reinstall jaxkernels")
    if runtime := getattr(module, "cuda_major", None):
        driver = gpus.driver_cuda_version()
        if driver and driver[0] < runtime:  # Within a major version, any driver will do.
            return Backend(name, False, _driver_is_too_old(driver, runtime, build))
        detail = f"CUDA {runtime}" if driver else f"CUDA {runtime}; no NVIDIA driver was found"
    CONSTANTS.update(module.constants)
    for op in module.ops:
        jax.ffi.register_ffi_target(TARGET_PREFIX + op, module.handler, _XLA_PLATFORMS[name])
    return Backend(name, True, detail, frozenset(module.ops))


# By JAX's name for the platform that each serves.
BACKENDS = {name: _load(name) for name in PLATFORMS}


def report() -> list[Backend]:
    """Every back end, loaded or not."""
    return list(BACKENDS.values())


def default_platform() -> str:
    """That of JAX's default device, by its name in `PLATFORMS` if it has one there."""
    for name in PLATFORMS:
        with contextlib.suppress(RuntimeError):
            if jax.devices()[0] in jax.devices(name):
                return name
    return jax.default_backend()
