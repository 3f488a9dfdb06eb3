"""What `fuse` does on an NVIDIA GPU, seen and run without one."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax

from jaxkernels._core import fuse
from jaxkernels._core.backends import BACKENDS, PLATFORMS


@contextlib.contextmanager
def pretend_built(platform):
    """Ops lower for this platform as if its module were built. Such a program cannot run."""
    stand_in = dataclasses.replace(BACKENDS["cpu"], name=platform)
    with mock.patch.dict(BACKENDS, {platform: stand_in}):
        yield


def joined_everywhere():
    """A context in which `fuse` joins kernels on the CPU and in the emulator too."""
    return mock.patch.object(fuse, "JOINED_ON", set(PLATFORMS))


def custom_calls(text):
    """For each of our custom calls in a lowered program, the ops that it runs, in order."""
    calls = []
    for line in re.findall(r"custom_call @jaxkernels_.*", text):
        steps = {int(i): op for i, op in re.findall(r'"(\d+)\.op" = "(\w+)"', line)}
        calls.append([steps[i] for i in sorted(steps)] or re.findall(r'\bop = "(\w+)"', line))
    return calls


def fused_calls(function, *args, platform="cuda"):
    """`custom_calls` of a function, jitted or not, lowered for a GPU. Shapes will do for `args`."""
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    with pretend_built(platform):
        return custom_calls(jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text())
