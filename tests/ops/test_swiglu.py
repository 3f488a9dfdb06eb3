from functools import partial

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkernels as jk
from tests.support import assert_rows_close, compile_for, every_dtype, f64, kernels, normal


def expected(gate, up, y_grad):
    gate, up, y_grad = f64(gate), f64(up), f64(y_grad)
    s = 1 / (1 + np.exp(-gate))
    return gate * s * up, y_grad * up * (s + gate * s * (1 - s)), y_grad * gate * s


def with_gradients(function, y_grad, *args):
    y, pull_back = jax.vjp(function, *args)
    return y, *pull_back(y_grad)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "gate", "shards"),
    [
        ((7,), "first", 1),
        ((70, 24), "second", 3),
        ((2, 3, 74), "first", 2),
        ((3, 4104), "second", 1),
    ],
)
def test_packed_and_separate(shape, gate, shards, dtype, rng):
    gates, ups, y_grad = 2 * normal(rng, (3, *shape), dtype)
    y, gate_grad, up_grad = expected(gates, ups, y_grad)

    def pack(gates, ups):
        pairs = zip(np.split(gates, shards, -1), np.split(ups, shards, -1), strict=True)
        return np.concatenate([h for p in pairs for h in (p if gate == "first" else p[::-1])], -1)

    run = jax.jit(with_gradients, static_argnums=0)
    packed = run(partial(jk.swiglu, gate=gate, shards=shards), y_grad, pack(gates, ups))
    actual = (*packed, *run(jk.swiglu, y_grad, gates, ups))
    for a, e in zip(actual, (y, pack(gate_grad, up_grad), y, gate_grad, up_grad), strict=True):
        assert_rows_close(a, e, dtype)


@pytest.mark.parametrize(("gate", "value"), [("first", 1.4621), ("second", 1.7616)])
def test_which_half_is_the_gate(gate, value):
    assert jk.swiglu(np.float32([1, 2]), gate=gate)[0] == pytest.approx(value, abs=1e-4)


def test_extreme_gates():
    gates = np.float32([-1e30, -200, -88, -87, 87, 200, 1e30, np.inf, np.nan])
    actual = jk.swiglu(gates, np.ones_like(gates))
    np.testing.assert_allclose(actual, [0, 0, 0, 0, *gates[4:]], rtol=1e-6, atol=1e-30)


def test_derivatives_are_native_and_match_differences(rng):
    x = normal(rng, (3, 16))
    check_grads(jk.swiglu, (x,), order=2, eps=1e-3, atol=2e-2, rtol=2e-2)
    gradient = jax.grad(lambda x: (jk.swiglu(x) ** 2).sum())
    assert kernels(compile_for(gradient, x)) == {"swiglu": 1, "swiglu_backward": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shards": 2},
            r"swiglu: x must have a last axis divisible by 2·shards = 4, got shape \(6,",
        ),
        ({"shards": 0}, "shards must be at least 1"),
        ({"gate": "left"}, "gate must be one of"),
        ({"up": np.ones(3, "float32")}, "up must have shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jk.swiglu(np.ones(6, "float32"), **options)
