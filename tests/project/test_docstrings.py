"""Every public function has an example in its docstring, and every example runs."""

import doctest
import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk

MODULES = ["jaxkernels", "jaxkernels.dsv4", "jaxkernels.blocks"]
FLAX_MODULES = ["jaxkernels.nnx", "jaxkernels.linen", "jaxkernels.models"]
# The API reference says that examples may take these for granted.
IMPORTED = {"jax": jax, "jnp": jnp, "np": np, "jk": jk}


def public_things(module_name):
    if module_name in FLAX_MODULES:
        try:
            importlib.import_module("flax.nnx")
        except (ImportError, AttributeError) as error:  # the second on a JAX too new for Flax
            pytest.skip(f"Flax cannot be imported: {error}")
    module = importlib.import_module(module_name)
    things = {name: getattr(module, name) for name in module.__all__}
    return {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}


def doctests(name, thing):
    """Those of a function, or of a class and its methods."""
    found = doctest.DocTestFinder().find(thing, name, module=False, globs=IMPORTED)
    return [test for test in found if test.examples]


@pytest.mark.parametrize("module", MODULES + FLAX_MODULES)
def test_everything_public_has_an_example(module):
    for name, thing in public_things(module).items():
        is_named_tuple = hasattr(thing, "_fields")  # which the examples of its users show
        assert doctests(name, thing) or is_named_tuple, f"{name} has no example"


@pytest.mark.parametrize("module", MODULES + FLAX_MODULES)
def test_examples_print_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(verbose=False), []
    for name, thing in public_things(module).items():
        for test in doctests(name, thing):
            with np.printoptions(precision=3, suppress=True):
                runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
