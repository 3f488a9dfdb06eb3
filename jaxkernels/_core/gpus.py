"""What kind of GPU and driver a program will run on, where that decides its kernels."""

import ctypes
import os

import jax


def is_portable() -> bool:
    """Whether the user has asked for the kernels that every GPU runs."""
    return os.environ.get("JAXKERNELS_GPU_ISA") == "portable"


def _capabilities() -> set[str]:
    return {getattr(device, "compute_capability", "") for device in jax.local_devices()}


def may_be_hopper() -> bool:
    """True also where there is no GPU to ask. Any GPU can run what is chosen for Hopper."""
    return bool(_capabilities() & {"", "9.0"})


def is_before_ampere() -> bool:
    """On CUDA, whether there is a GPU that the kernels cannot run on."""
    return any(0 < float(capability or 0) < 8 for capability in _capabilities())


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, if there is one. This starts no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else divmod(version.value // 10, 100)
