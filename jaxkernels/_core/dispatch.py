"""Sends a call to an op's primitive, or straight to its reference."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxkernels._core.description import Description
from jaxkernels._core.invocation import Invocation, ResultSpecs
from jaxkernels._core.sharding import explicit
from jaxkernels._core.signature import Implementation


def dispatch(
    op: Description,
    arguments: Mapping[str, Any],
    implementation: Implementation,
    result_specs: ResultSpecs = None,
) -> Any:
    call, arrays = Invocation.split(op, arguments, implementation)
    call = dataclasses.replace(call, result_specs=result_specs)
    values = *arrays, *call.results(arrays).values()
    double = any(value.dtype in (np.float64, np.complex128) for value in values)
    if double and implementation == "native":
        raise TypeError(f"{op.name}: the native kernels take no float64")
    arrays = explicit.vary_alike(arrays)
    # An op without derivatives stays a primitive, so that differentiating it raises.
    if not double and implementation != "reference":
        results = _bind(call, arrays)
    elif op.no_derivative:
        results = op.primitive.bind(*arrays, call=call.using("reference"))
    else:
        results = explicit.reference(call, *arrays)
    return call.pack(arrays, results)


def _bind(call: Invocation, arrays: list[Any]) -> list[Any]:
    if not any(spec.unreduced for _, spec in call.result_specs or ()):
        return call.op.primitive.bind(*arrays, call=call)
    # From JAX 0.12, only its own primitives may give an unreduced array.
    local = partial(call.op.primitive.bind, call=dataclasses.replace(call, result_specs=None))
    return explicit.on_shards(call, local, *arrays)
