"""Clocks, and the memory system's ceiling."""

import collections
import ctypes
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def compiled(
    function: Callable[..., Any], args: Sequence[Any], donate: int | None = None, tuned: bool = True
) -> jax.stages.Compiled:
    """`args` may be only shapes. Tuning XLA's products takes longer than all the rest on a GPU."""
    donation = {} if donate is None else {"donate_argnums": donate, "keep_unused": True}
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    lowered = jax.jit(function, **donation).lower(*args)
    return lowered.compile(untuned if on_gpu() and not tuned else None)


class Repeated:
    """A program that can be called over and over. Its last result replaces the argument `donate`,
    so that a cache is updated in place."""

    def __init__(self, program: jax.stages.Compiled, args: Sequence[Any], donate: int | None):
        self.program, self.args, self.donate = program, list(args), donate
        if donate is not None:
            self.args[donate] = jax.tree.map(jnp.copy, args[donate])

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: Sequence[Any],
        donate: int | None = None,
        tuned: bool = True,
    ) -> "Repeated":
        return cls(compiled(function, args, donate, tuned), args, donate)

    def __call__(self) -> Any:
        result = jax.block_until_ready(self.program(*self.args))
        if self.donate is not None:
            self.args[self.donate] = result[-1] if isinstance(result, tuple) else result
        return result


def overwriting(function: Callable[..., Any], args: Sequence[Any]) -> Repeated:
    """Each result, as a 1-tuple, replaces the last. On a CPU, the page faults of a large new array
    can take longer than the op."""
    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
    return Repeated.of(lambda _, *args: (function(*args),), [results, *jax.device_put(args)], 0)


@functools.cache
def evictor() -> Repeated:
    """Reads several times the last cache's size, on every core. As it writes next to nothing, it
    leaves no dirty lines that the next kernel would have to write back."""
    size = cache[1] if (cache := last_cache()) else 2**26
    if on_gpu():  # XLA's loads, unlike a streaming kernel's, displace what the cache holds.
        return Repeated.of(
            lambda x: x.max(axis=1), [jnp.ones((5 * size >> 14, 2**12))], None, False
        )
    return Repeated.of(jk.argmax, [jnp.ones((3 * size >> 18, 2**16), jnp.float32)])


def wall_seconds(run: Callable[[], Any], repeats: int = 8, cold: bool = False) -> float:
    """The best of several runs. If `cold`, the CPU's caches are emptied before each."""
    times = []
    for _ in range(repeats + 1):
        if cold:
            evictor()()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def launches(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each GPU kernel that `run` launches, with its time as CUPTI measures it, after a warm-up."""
    from jax.experimental.mosaic.gpu import profiler

    class Opaque(jax.stages.Compiled):  # The profiler would jit anything else.
        def __init__(self) -> None:
            pass

        def __call__(self) -> None:
            run()

    _, kernels = profiler.Cupti(finalize=False).measure(Opaque(), aggregate=False)()
    return [(name, ms / 1e3) for name, ms in kernels or []]


@functools.cache
def eviction_kernels() -> list[tuple[str, float]]:
    return launches(evictor())


@functools.cache
def attach_profiler() -> None:
    """To see the kernels in a CUDA graph, CUPTI should be there before XLA builds it."""
    if on_gpu():
        launches(evictor())


def kernel_seconds(run: Callable[[], Any], repeats: int = 15) -> float:
    """The sum of the median times of a call's kernels, with L2 emptied before each call."""
    evicting = eviction_kernels()

    def cold_calls() -> None:
        for _ in range(repeats):
            evictor()()
            run()

    # CUPTI promises no order, and XLA gives unrelated kernels one name. So kernels are told apart
    # by their names, and then by their times.
    by_name = collections.defaultdict(list)
    for name, duration in launches(cold_calls):
        by_name[name].append(duration)
    for name, usual in evicting:
        by_name[name] = sorted(by_name[name], key=lambda t: abs(t - usual))[repeats:]
    counts = [len(times) for times in by_name.values()]
    if not any(counts) or any(count % repeats for count in counts):
        raise RuntimeError(f"CUPTI's {sum(counts)} kernels are not those of {repeats} like calls")
    kernels = (np.sort(times).reshape(-1, repeats) for times in by_name.values() if times)
    return float(sum(np.median(times, axis=1).sum() for times in kernels))


def seconds(run: Callable[[], Any]) -> float:
    """From cold caches: kernel time on a GPU, and wall-clock time on a CPU."""
    return kernel_seconds(run) if on_gpu() else wall_seconds(run, cold=True)


def copier(size: int) -> Repeated:
    """A kernel that reads `size` bytes, and writes as many. On a CPU it overwrites its last
    result, since a new one's page faults could take longer than the copy."""
    words = jax.random.bits(jax.random.key(0), (max(size // 4, 1),))
    return Repeated.of(lambda words, _: ~words, [words, words], None if on_gpu() else 1)


@functools.cache
def gpu_copy_bandwidth() -> float:
    """Bytes read and written each second by a 1 GiB copy."""
    return 2 * 2**30 / seconds(copier(2**30))


def copy_seconds(size: int) -> float:
    """The time in which a copy reads and writes `size` bytes in all."""
    if on_gpu():
        return size / gpu_copy_bandwidth()
    copied = min(size, 2**30)  # which is far past any cache
    return wall_seconds(copier(copied // 2), 24, cold=True) * size / max(copied, 1)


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
    """Where calls run back to back, inputs of this size may not come from memory."""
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
