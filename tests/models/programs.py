"""The engine's programs, traced on shapes alone, and a way to see JAX compile."""

import contextlib

import jax
import numpy as np

from jaxkernels.models._engine.scheduler import Scheduler
from jaxkernels.models._engine.steps import Batch, steps_for


class Programs:
    def __init__(self, model, rows, pages=4):
        self.steps, self.weights = steps_for(model)
        replicas = self.steps.replicas
        with jax.set_mesh(replicas.mesh):
            self.state = self.steps.start.eval_shape(self.weights, rows, pages, model.dtype)
        (_, seats, tables), chunk = Scheduler([], 1, rows, 4).prefill(16, rows)
        self.batch, self.chunk = jax.tree.map(
            lambda own: replicas.put(np.concatenate([own] * replicas.count)),
            (Batch(seats, tables, seats, seats, None, np.int32([-1])), chunk),
        )

    def decode(self, count):
        return self._trace(self.steps.decode, count=count)

    def prefill(self):
        return self._trace(self.steps.prefill, self.chunk)

    def copy(self):
        with jax.set_mesh(self.steps.replicas.mesh):
            return self.steps.copy.trace(self.weights, self.state, self.chunk)

    def _trace(self, program, *args, **options):
        with jax.set_mesh(self.steps.replicas.mesh):
            return program.trace(
                self.weights, self.state, self.batch, *args, scores=False, **options
            )


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that is compiled, or read from the disk."""
    compiled = []

    def listener(event, duration, **details):
        compiled.append(details) if "backend_compile" in event else None

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
