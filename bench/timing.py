"""Clocks, and the memory system's ceiling."""

import ctypes
import functools
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


class Repeated:
    """A compiled function that can be called over and over. Its last result replaces the
    argument `donate`, so that a cache is updated in place."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        donate: int | None,
        compiler_options: dict[str, Any] | None = None,
    ):
        self.args, self.donate = list(args), donate
        if donate is not None:
            self.args[donate] = jax.tree.map(jnp.copy, args[donate])
        donation = {} if donate is None else {"donate_argnums": donate, "keep_unused": True}
        jitted = jax.jit(function, **donation)
        self.compiled = jitted.lower(*self.args).compile(compiler_options)

    def __call__(self) -> Any:
        result = jax.block_until_ready(self.compiled(*self.args))
        if self.donate is not None:
            self.args[self.donate] = result[-1] if isinstance(result, tuple) else result
        return result


def overwriting(function: Callable[..., Any], args: Sequence[Any]) -> Repeated:
    """Each result, as a 1-tuple, replaces the last. On a CPU, the page faults of a large new array
    can take longer than the op."""
    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
    return Repeated(lambda _, *args: (function(*args),), [results, *jax.device_put(args)], 0)


@functools.cache
def _cache_filler() -> Repeated:
    """Reads three times the last cache's size, on every core."""
    size = cache[1] if (cache := last_cache()) else 2**26
    return Repeated(jk.argmax, [jnp.ones((3 * size >> 18, 2**16), jnp.float32)], None)


def wall_seconds(run: Callable[[], Any], repeats: int = 8, cold: bool = False) -> float:
    """The best of several runs. If `cold`, the CPU's caches are emptied before each."""
    times = []
    for _ in range(repeats + 1):
        if cold:
            _cache_filler()()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def kernel_seconds(run: Callable[[], Any], repeats: int = 15) -> list[tuple[str, float]]:
    """Each GPU kernel that `run` launches, with its median time as CUPTI measures it."""
    from jax.experimental.mosaic.gpu import profiler

    class Opaque(jax.stages.Compiled):  # The profiler would jit anything else.
        def __init__(self) -> None:
            pass

        def __call__(self) -> None:
            run()

    measure = profiler.Cupti(finalize=False).measure(Opaque(), aggregate=False, iterations=repeats)
    launches = zip(*measure()[1], strict=True)
    return [(runs[0][0], statistics.median(ms for _, ms in runs) / 1e3) for runs in launches]


def seconds(run: Callable[[], Any]) -> float:
    """Summed kernel time on a GPU, and on a CPU wall-clock time from cold caches."""
    return sum(t for _, t in kernel_seconds(run)) if on_gpu() else wall_seconds(run, cold=True)


def copier(size: int) -> Repeated:
    """A kernel that reads `size` bytes, and writes as many. On a CPU it overwrites its last
    result, since a new one's page faults could take longer than the copy."""
    words = jax.random.bits(jax.random.key(0), (max(size // 4, 1),))
    return Repeated(lambda words, _: ~words, [words, words], None if on_gpu() else 1)


@functools.cache
def gpu_copy_bandwidth() -> float:
    """Bytes read and written each second by a 1 GiB copy."""
    return 2 * 2**30 / seconds(copier(2**30))


def copy_seconds(size: int) -> float:
    """The time in which a copy reads and writes `size` bytes in all."""
    if on_gpu():
        return size / gpu_copy_bandwidth()
    return wall_seconds(copier(size // 2), 24, cold=True)


@functools.cache
def last_cache() -> tuple[str, int] | None:
    """The name and size in bytes of the device's largest cache, on NVIDIA GPUs and Linux CPUs."""
    if on_gpu():
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return None
        size, l2_cache_size = ctypes.c_int(), 38  # a CUdevice_attribute
        ordinal = jax.devices()[0].local_hardware_id
        failed = driver.cuDeviceGetAttribute(ctypes.byref(size), l2_cache_size, ordinal)
        return None if failed else ("L2", size.value)
    caches = [
        (
            f"L{(size.parent / 'level').read_text().strip()}",
            int(size.read_text().strip("K\n")) << 10,
        )
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    ]
    return max(caches, default=None)


def cached(size: int | None) -> str | None:
    """Calls reuse their buffers, so inputs of this size may not come from memory."""
    if size is None:
        return None
    if (cache := last_cache()) is None:
        return "inputs may fit a cache" if size <= 2**28 else None
    name, capacity = cache
    if size <= capacity:
        return f"inputs fit {name}"
    return f"inputs partly fit {name}" if size <= 2 * capacity else None


def device_name() -> str:
    info = Path("/proc/cpuinfo")
    if on_gpu() or not info.exists():
        return jax.devices()[0].device_kind
    names = re.findall(r"model name\s*: (.*)", info.read_text()) or ["CPU"]
    return f"{names[0]}, {len(os.sched_getaffinity(0))} cores"
