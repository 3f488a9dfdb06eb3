"""The engine remembers a model's structure, and must notice every change to it."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxkernels.models._engine.structure import split


class Pair(nnx.Module):
    def __init__(self):
        self.scale, self.second = 1.0, nnx.Param(jnp.ones(2))
        self.first = nnx.Param(jnp.zeros(2))
        self.layers = nnx.List(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(11))


class Opaque(Pair, pytree=False):
    pass


CHANGES = {
    "a value": lambda model: model.first.set_value(jnp.full(2, 3.0)),
    "a setting": lambda model: setattr(model, "scale", 2.0),
    "metadata": lambda model: model.first.set_metadata(tag="frozen"),
    "a layer": lambda model: model.layers.append(nnx.Linear(2, 3, rngs=nnx.Rngs(0))),
    "a tied variable": lambda model: setattr(model, "second", model.first),
    "a tied layer": lambda model: model.layers.__setitem__(2, model.layers[10]),
    "a number in a list": lambda model: setattr(model, "extra", nnx.data([0.5, model.first])),
    "a bare array": lambda model: setattr(model, "bare", jnp.arange(3)),
}


@pytest.mark.parametrize("kind", [Pair, Opaque])
@pytest.mark.parametrize("change", CHANGES)
def test_it_agrees_with_flax_after_a_change(kind, change):
    model = kind()
    split(model), CHANGES[change](model)
    graph, state = nnx.split(model)
    for _ in range(2):
        structure, weights = split(model)
        assert (structure.graph, structure.tree) == (graph, jax.tree.structure(state))
        assert list(map(id, weights)) == list(map(id, jax.tree.leaves(state)))


def test_a_copy_has_the_same_structure_and_so_the_same_programs():
    model = Pair()
    assert split(jax.jit(lambda model: model)(model))[0] is split(model)[0]
