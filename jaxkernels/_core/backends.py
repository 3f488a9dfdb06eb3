"""Loads the compiled back ends and registers their handlers with XLA."""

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

TARGET_PREFIX = "jaxkernels_"
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
PLATFORMS = tuple(_XLA_PLATFORMS)
# Sizes that kernels fix, from their JK_CONSTANT lines. Every back end has the same, and with none
# loaded this is empty: read it only in an op's `scratch` and `lower`.
CONSTANTS: dict[str, int] = {}


@dataclass(frozen=True)
class Backend:
    """One back end. `detail` is its instruction set, or why it did not load and what to do."""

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


def _load(name: str) -> Backend:
    try:
        module, detail = _import_cpu() if name == "cpu" else (_import(f"_{name}"), "loaded")
    except ModuleNotFoundError:
        wanted = "cpu" if name == "cpu" else f"cpu,{name}"
        remedy = f"install its compiler and run `JAXKERNELS_BACKENDS={wanted} pip install .`"
        return Backend(name, False, f"not built: {remedy}")
    except ImportError as error:
        return Backend(name, False, f"cannot load ({error}): reinstall jaxkernels on this machine")
    # Registering a handler that is newer than jaxlib would break JAX's own start-up.
    if module.ffi_version > _jaxlib_ffi_version():
        problem = f"built for a newer jaxlib than {jaxlib.__version__}"
        return Backend(name, False, f"{problem}: upgrade jaxlib, or reinstall jaxkernels")
    CONSTANTS.update(module.constants)
    for op in module.ops:
        jax.ffi.register_ffi_target(TARGET_PREFIX + op, module.handler, _XLA_PLATFORMS[name])
    return Backend(name, True, detail, frozenset(module.ops))


# By JAX's name for the platform that each serves.
BACKENDS = {name: _load(name) for name in PLATFORMS}


def report() -> list[Backend]:
    """Every back end, loaded or not."""
    return list(BACKENDS.values())
