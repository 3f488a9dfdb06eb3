"""What an op's description promises, on small ops of this file's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkernels._core import Backward, Op
from jaxkernels._core.description import OPS
from tests.support import assert_rows_close, collectives, compile_for, normal


def plain_op(name, reference, **description):
    def lower(backend, **arguments):
        return reference(**arguments)

    return Op(f"test_{name}", reference=reference, lower=lower, **description)


def in_place_op(name, function, saved, slope):
    """`state = function(state)`, whose backward pass reads the value called `saved`."""
    backward = plain_op(
        f"{name}_backward",
        lambda state_grad, wrt, **values: state_grad * slope(values[saved]),
        operands={saved: "...", "state_grad": "..."},
        results={"state_grad": "..."},
        shapes=lambda state_grad, **_: {"state_grad": state_grad},
    )
    return plain_op(
        name,
        lambda state: function(state),
        operands={"state": "..."},
        results={"state": "..."},
        shapes=lambda state: {"state": state},
        backward=Backward(backward, {"state": "state_grad"}),
    )


@pytest.fixture(autouse=True)
def forget_these_ops():
    before = set(OPS)
    yield
    for name in set(OPS) - before:
        del OPS[name]


def test_an_operand_updated_in_place_is_saved_as_it_came():
    square = in_place_op("square", jnp.square, "state", lambda state: 2 * state)
    value, gradient = jax.value_and_grad(lambda x: square(state=x))(jnp.float32(3))
    assert (value, gradient) == (9, 6)
    assert jax.jvp(lambda x: square(state=x), (jnp.float32(3),), (jnp.float32(1),)) == (9, 6)


def test_an_operand_updated_in_place_can_be_saved_as_it_left(rng):
    exp, x = in_place_op("exp", jnp.exp, "state_after", lambda after: after), normal(rng, 5)
    assert_rows_close(jax.jit(jax.grad(lambda x: exp(state=x).sum()))(x), np.exp(x))


def test_an_operand_that_broadcasts_is_neither_copied_nor_split(rng):
    seen = []

    def add(x, offset):
        seen.append(offset.shape)
        return x + offset

    op = plain_op(
        "add",
        add,
        operands={"x": "... H", "offset": "... H"},
        results={"y": "... H"},
        shapes=lambda x, **_: {"y": x},
        broadcast=("offset",),
    )
    x, offset = normal(rng, (6, 2, 4)), normal(rng, (2, 1))
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x", None, "y")))
    compiled = compile_for(jax.vmap(lambda x: op(x=x, offset=offset)), sharded)
    assert_rows_close(compiled(sharded), x + offset)
    assert seen == [(1, 2, 1)] and not collectives(compiled)
