"""Separates a model's structure from its weights. `nnx.split` takes as long as a large prefill, so
it runs only when the structure is new."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

_REMEMBERED = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Equal ones are the same object, so they compare at no cost."""

    graph: Any
    tree: Any  # of the state

    def merge(self, weights: list[Any]) -> Any:
        return nnx.merge(self.graph, self.tree.unflatten(weights))


@dataclasses.dataclass
class _Recipe:
    structure: Structure | None = None
    places: tuple[int, ...] = ()  # of the weights, among the leaves of the model as a pytree


_structure = functools.lru_cache(_REMEMBERED)(Structure)
_recipe = functools.lru_cache(_REMEMBERED)(lambda *outline: _Recipe())


def _split_graph(model: nnx.Module) -> tuple[Structure, list[Any]]:
    graph, state = nnx.split(model)
    weights, tree = jax.tree.flatten(state)
    return _structure(graph, tree), weights


def split(model: nnx.Module) -> tuple[Structure, list[Any]]:
    """The structure, and the leaves of the state, none of which is copied."""
    nodes, modules = jax.tree.flatten(model, lambda node: isinstance(node, nnx.Variable))
    # Flax and JAX disagree on other leaves: a number in a list, or a class with pytree=False.
    if not all(isinstance(node, nnx.Variable | jax.Array | np.ndarray) for node in nodes):
        return _split_graph(model)
    leaves, variables = jax.tree.flatten(nodes)
    firsts: dict[int, int] = {}  # A pytree does not say which variables are shared.
    recipe = _recipe(modules, variables, *(firsts.setdefault(id(n), len(firsts)) for n in nodes))
    if recipe.structure is None:
        structure, weights = _split_graph(model)
        numbered = jax.tree.leaves(structure.merge([np.array(i) for i in range(len(weights))]))
        recipe.places = tuple(np.unique(numbered, return_index=True)[1])
        recipe.structure = structure
    return recipe.structure, [leaves[place] for place in recipe.places]
