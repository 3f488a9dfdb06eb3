"""What kind of GPU a program will run on, where that decides which kernel is fastest."""

import os

import jax


def is_portable() -> bool:
    """Whether the user has asked for the kernels that every GPU runs."""
    return os.environ.get("JAXKERNELS_GPU_ISA") == "portable"


def may_be_hopper() -> bool:
    """True also where there is no GPU to ask. Any GPU can run what is chosen for Hopper."""
    kinds = {getattr(device, "compute_capability", "") for device in jax.local_devices()}
    return bool(kinds & {"", "9.0"})
