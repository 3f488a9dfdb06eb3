"""What kind of GPU a program will run on, where that decides which kernel is fastest."""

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
