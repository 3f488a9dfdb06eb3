"""Lowers an op to its kernel or its reference, on whatever part of the arrays a device holds."""

import functools
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxkernels._core.backends import BACKENDS, TARGET_PREFIX
from jaxkernels._core.invocation import Invocation, usual_promotion
from jaxkernels._core.sharding import auto, explicit


def _attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        kinds = set(map(type, value))
        if str in kinds:
            return " ".join(value)
        return np.array(value, np.float32 if float in kinds else np.int64)
    return {bool: np.bool_, int: np.int64, float: np.float32, str: str}[type(value)](value)


def call_handler(
    op: str, operands: Mapping[str, Any], results: Mapping[str, Any], **options: Any
) -> dict[str, Any]:
    """Calls the native handler named `op`. An op's `lower` uses this for a kernel that has no
    primitive of its own.

    `results` has each result's shape and type, and its arrays come back under the same names. Any
    operand, result or option that is None is left out.
    """
    ins, outs, given = (
        {name: value for name, value in named.items() if value is not None}
        for named in (operands, results, options)
    )
    kernel = jax.ffi.ffi_call(
        TARGET_PREFIX + op,
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in outs.values()],
        input_output_aliases={list(ins).index(n): i for i, n in enumerate(outs) if n in ins},
    )
    attributes = {name: _attribute(value) for name, value in given.items()}
    names = {"op": op, "operands": " ".join(ins), "results": " ".join(outs)}
    return dict(zip(outs, kernel(*ins.values(), **attributes, **names), strict=True))


def call_kernel(call: Invocation, backend: str, *arrays: Any) -> list[Any]:
    op, results = call.op, call.results(arrays)
    if all(0 in result.shape for result in results.values()):
        return [jnp.zeros(result.shape, result.dtype) for result in results.values()]
    scratch = op.scratch(backend, **call.arguments(arrays)) if op.scratch else {}
    named = dict(zip(call.operands, arrays, strict=True))
    outputs = call_handler(op.name, named, {**results, **scratch}, **dict(call.options))
    return [outputs[name] for name in results]


def _native(call: Invocation, platform: str) -> Callable[..., list[Any]]:
    backend, lower = BACKENDS[platform].name, call.op.lower
    if lower is None:
        return partial(call_kernel, call, backend)
    lower = usual_promotion()(lower)
    return lambda *arrays: call.unpack(arrays, lower(backend, **call.arguments(arrays)))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jaxkernels is using plain jax.numpy: {message}", RuntimeWarning, stacklevel=1)


def _runs_natively(call: Invocation, platform: str | None) -> bool:
    if call.implementation == "reference":
        return False
    if platform is None:
        problem = "there are kernels for CPU, CUDA and ROCm only"
    elif not (backend := BACKENDS[platform]).loaded:
        problem = f"the {platform} back end is unavailable ({backend.detail})"
    elif call.op.lower is None and call.op_name not in backend.ops:
        problem = f"the {platform} back end was built without {call.op_name}; reinstall jaxkernels"
    else:
        return True
    if call.implementation == "native":
        raise RuntimeError(f"{call.op_name}: implementation='native' cannot run: {problem}")
    if platform is not None:
        _warn_once(problem)
    return False


def native(call: Invocation, platform: str) -> Callable[..., list[Any]] | None:
    """What the call lowers to on one device, or None if that is the reference."""
    return _native(call, platform) if _runs_natively(call, platform) else None


def rule(platform: str | None, ctx: Any, *operands: Any, call: Invocation) -> Any:
    local: Callable[..., list[Any]] = call.reference
    if _runs_natively(call, platform):
        assert platform is not None
        auto.refuse_what_gspmd_aborts_on(ctx, call)
        if auto.is_needed(ctx):
            return auto.partitioned_call(ctx, operands, call, platform)
        local = _native(call, platform)
    return mlir.lower_fun(partial(explicit.on_shards, call, local), True)(ctx, *operands)


auto.register(_native)
