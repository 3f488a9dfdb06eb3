"""Gives a described op's primitive its rules, and makes the op callable."""

from functools import partial
from typing import Any

from jax.interpreters import ad, batching, mlir, xla

from jaxkernels._core import batch, derivatives, lowering
from jaxkernels._core.backends import PLATFORMS
from jaxkernels._core.description import Description
from jaxkernels._core.dispatch import dispatch
from jaxkernels._core.invocation import Invocation
from jaxkernels._core.sharding import explicit
from jaxkernels._core.signature import Implementation


class Op(Description):
    """A primitive with its rules. It takes and returns what its reference does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        primitive = self.primitive
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(explicit.result_avals)
        batching.fancy_primitive_batchers[primitive] = batch.rule
        ad.primitive_jvps[primitive] = derivatives.jvp
        ad.primitive_transposes[primitive] = derivatives.transpose
        mlir.register_lowering(primitive, partial(lowering.rule, None))
        for platform in PLATFORMS:
            mlir.register_lowering(primitive, partial(lowering.rule, platform), platform=platform)

    def __call__(self, *, implementation: Implementation = None, **arguments: Any) -> Any:
        return dispatch(self, arguments, implementation)

    def call_kernel(self, backend: str, **arguments: Any) -> Any:
        """The bare FFI call, for use in `lower`."""
        call, arrays = Invocation.split(self, arguments, "native")
        return call.pack(arrays, lowering.call_kernel(call, backend, *arrays))
