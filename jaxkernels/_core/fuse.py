"""`fuse`, which marks a function's equations for `fused_call.py` to join when they are lowered."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import mlir, partial_eval

from jaxkernels._core import fused_call, lowering
from jaxkernels._core.backends import PLATFORMS
from jaxkernels._core.checks import Checker, kind_of
from jaxkernels._core.invocation import Invocation
from jaxkernels._core.jax_internals import gather_equations

P = ParamSpec("P")
R = TypeVar("R")

# Elsewhere kernels never overlap, so joining them would gain nothing.
JOINED_ON = {"cuda"}
# By primitive, the parameters that hold a plain call's function, and a loop's or a branch's body.
_CALLS = {
    "jaxkernels_fuse": "jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps a function, such as a decode step, so that its kernels follow each other more closely.

    The wrapper has the same arguments and results. Under `jit` on one NVIDIA GPU, consecutive
    kernels become one custom call, in which each fetches its weights while the one before it runs.
    Everywhere else, `grad` and `vmap` included, it is `function` and no more.

    >>> def feed_forward(x, gate_up, down):
    ...     return jk.linear(jk.linear(x, gate_up, activation="swiglu"), down, residual=x)
    >>> step = jax.jit(jk.fuse(feed_forward))
    >>> step(jnp.ones((1, 8)), jnp.ones((32, 8)), jnp.ones((8, 16))).shape
    (1, 8)
    """
    if not callable(function):
        Checker("fuse").fail("function", "be callable", kind_of(function), TypeError)

    @functools.wraps(function, updated=())  # A module's attributes are not the wrapper's.
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        with gather_equations(_fuse_p):
            return function(*args, **kwargs)

    return fused


def _closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())


class _Fuse(Primitive):
    multiple_results = True

    def bind(self, *arrays: Any, jaxpr: Any) -> Any:  # type: ignore[override]
        """A transformation meets the equations themselves, so it needs no rule for this."""
        return fuse(jaxpr_as_fun(_closed(jaxpr)))(*arrays)


def _prune(used: list[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = context[-1]  # What comes before it depends on JAX's version.
    jaxpr, needed = partial_eval.dce_jaxpr(equation.params["jaxpr"], used)
    invars = list(itertools.compress(equation.invars, needed))
    outvars = list(itertools.compress(equation.outvars, used))
    pruned = equation.replace(invars=invars, outvars=outvars, params={"jaxpr": jaxpr})
    return needed, pruned if outvars else None


def _expand(platform: str, equation: JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Replaces an op by what it lowers to (FFI calls, XLA's operations, or other ops), and a call
    by its contents. A loop stays, with its body fused in turn."""
    name, params = equation.primitive.name, equation.params
    call = params.get("call")
    is_op = isinstance(call, Invocation) and equation.primitive is call.op.primitive
    if is_op and (native := lowering.native(params["call"], platform)):
        inner = jax.make_jaxpr(native)(*arguments)
    elif name in _CALLS and not params.get("differentiated"):  # which needs remat's own barrier
        inner = _closed(params[_CALLS[name]])
    else:
        if key := _BODIES.get(name):
            equation = equation.replace(params=params | {key: jax.tree.map(_fused, params[key])})
        return fused_call.bind(equation, arguments)
    return fused_call.evaluate(inner, arguments, functools.partial(_expand, platform))


def _fused(body: Any) -> Any:
    return jax.make_jaxpr(fuse(jaxpr_as_fun(body)))(*body.in_avals)


def _joined(platform: str, closed: Any, *arrays: Any) -> list[Any]:
    expand = functools.partial(_expand, platform)
    expanded = jax.make_jaxpr(lambda *xs: fused_call.evaluate(closed, xs, expand))(*arrays)
    return fused_call.join(expanded, arrays)


def _on_one_device(ctx: Any) -> bool:
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices > 1:
        return False
    return all(aval.sharding.mesh.empty for aval in (*ctx.avals_in, *ctx.avals_out))


def _lower(platform: str | None, ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    function = jaxpr_as_fun(_closed(jaxpr))
    if platform and platform in JOINED_ON and _on_one_device(ctx):
        function = functools.partial(_joined, platform, _closed(jaxpr))
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


_fuse_p = _Fuse("jaxkernels_fuse")
_fuse_p.def_abstract_eval(lambda *_, jaxpr: [variable.aval for variable in jaxpr.outvars])
partial_eval.dce_rules[_fuse_p] = _prune
for _platform in (None, *PLATFORMS):
    mlir.register_lowering(_fuse_p, functools.partial(_lower, _platform), platform=_platform)
