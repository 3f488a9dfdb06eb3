"""Every use of JAX's private modules, each with its reason."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jax._src import core, source_info_util, xla_bridge
from jax._src.interpreters import partial_eval
from jax._src.lib import xla_client

# XLA's partitioner speaks in these, and JAX has no public name for them.
HloSharding = xla_client.HloSharding


def tiled_sharding(devices: np.ndarray) -> Any:
    """`devices` has an axis for each of the array's, then one over a tile's replicas."""
    proto = xla_client.OpSharding()
    proto.type = xla_client.OpSharding.Type.OTHER
    proto.replicate_on_last_tile_dim = devices.shape[-1] > 1
    proto.tile_assignment_dimensions = devices.shape[: None if devices.shape[-1] > 1 else -1]
    proto.tile_assignment_devices = devices.ravel().tolist()
    return HloSharding.from_proto(proto)


def register_partitioner(
    target: str, partition: Callable[..., Any], infer: Callable[..., Any]
) -> None:
    """The public `custom_partitioning` puts an object's address in the program, which breaks
    `jax.export` and the compilation cache. This registers a partitioner under a name instead."""
    register = partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, shape, config: sharding,
        partition=partition,
        infer_sharding_from_operands=infer,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    # GPU plugins each have their own registry: those yet to load, and those that have.
    xla_bridge.register_plugin_callbacks(register)


@contextlib.contextmanager
def gather_equations(primitive: Any) -> Iterator[None]:
    """While a jaxpr is being built, moves the equations that the block adds into one equation of
    `primitive`, as its parameter `jaxpr`. Those with side effects stay outside.

    The public way is to trace the block apart, but Flax lets no inner trace change a module.
    """
    trace = core.trace_ctx.trace
    if not isinstance(trace, partial_eval.DynamicJaxprTrace):
        yield
        return
    entries = trace.frame.tracing_eqns
    start = len(entries)
    yield
    added = (entry() if isinstance(entry, weakref.ref) else entry for entry in entries[start:])
    runs = [(p, list(run)) for p, run in itertools.groupby(filter(None, added), _is_plain)]
    del entries[start:]
    for plain, run in reversed(runs):  # What a run must give depends on those after it.
        entries[start:start] = [_one_equation(primitive, run)] if plain else run


def _is_plain(equation: Any) -> bool:
    avals = [tracer.aval for tracer in equation.in_tracers]
    is_high = equation.primitive.is_high(*avals, **equation.params) or any(a.is_high for a in avals)
    return not (equation.effects or is_high)


def _one_equation(primitive: Any, run: list[Any]) -> Any:
    """Empties `run`. A tracer keeps the equation that made it alive, so once the equations let go
    of each other, those that survive are the ones whose results may still be wanted."""
    made = {variable for e in run for variable in e.outvars}
    inputs = {
        tracer.val: tracer
        for e in run
        for tracer in e.in_tracers
        if isinstance(tracer.val, core.Var) and tracer.val not in made
    }
    equations, references = list(map(_detached, run)), list(map(weakref.ref, run))
    run.clear()
    survivors = [e for reference in references if (e := reference())]
    outputs = [variable for e in survivors for variable in e.outvars]
    origin = core.DebugInfo(primitive.name, primitive.name, None, None)
    whole = partial_eval.TracingEqn(
        list(inputs.values()),
        outputs,
        primitive,
        {"jaxpr": core.Jaxpr([], list(inputs), outputs, equations, debug_info=origin)},
        core.no_effects,
        source_info_util.new_source_info(),
        equations[0].ctx,
    )
    for survivor in survivors:  # Its tracers now keep the new equation alive.
        survivor.params = {"moved_to": whole}
    return whole


def _detached(e: Any) -> Any:
    invars, e.in_tracers = [tracer.val for tracer in e.in_tracers], []
    return core.JaxprEqn(invars, e.outvars, e.primitive, e.params, e.effects, e.source_info, e.ctx)
