from functools import partial

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
    oracle,
)

GPT_OSS = {"limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
every_activation = pytest.mark.parametrize("activation", ["swiglu", "geglu", jk.SwiGLU(**GPT_OSS)])


def function_of(activation):
    return {"swiglu": jk.swiglu, "geglu": jk.geglu}.get(activation, partial(jk.swiglu, **GPT_OSS))


def expected(gate, up, y_grad, activation):
    """The result, and its gradients by complex steps, which are exact to rounding."""
    gate, up, y_grad = f64(gate), f64(up), f64(y_grad)
    slopes = (oracle.activate(gate + a, up + b, activation) for a, b in ((1e-30j, 0), (0, 1e-30j)))
    return oracle.activate(gate, up, activation), *(y_grad * s.imag * 1e30 for s in slopes)


def with_gradients(function, y_grad, *args):
    y, pull_back = jax.vjp(function, *args)
    return y, *pull_back(y_grad)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "gate", "shards", "activation"),
    [
        ((7,), "first", 1, "swiglu"),
        ((70, 24), "second", 3, "swiglu"),
        ((2, 3, 74), "first", 2, "swiglu"),
        ((3, 4104), "second", 1, "swiglu"),
        ((2, 3, 74), "second", 2, "geglu"),
        ((3, 1096), "first", 1, jk.SwiGLU(**GPT_OSS)),
    ],
)
def test_packed_and_separate(shape, gate, shards, activation, dtype, rng):
    gates, ups, y_grad = 2 * normal(rng, (3, *shape), dtype)
    y, gate_grad, up_grad = expected(gates, ups, y_grad, activation)
    function = function_of(activation)

    def pack(gates, ups):
        pairs = zip(np.split(gates, shards, -1), np.split(ups, shards, -1), strict=True)
        return np.concatenate([h for p in pairs for h in (p if gate == "first" else p[::-1])], -1)

    run = jax.jit(with_gradients, static_argnums=0)
    packed = run(partial(function, gate=gate, shards=shards), y_grad, pack(gates, ups))
    actual = (*packed, *run(function, y_grad, gates, ups))
    for a, e in zip(actual, (y, pack(gate_grad, up_grad), y, gate_grad, up_grad), strict=True):
        assert_rows_close(a, e, dtype)


@pytest.mark.parametrize(("gate", "value"), [("first", 1.4621), ("second", 1.7616)])
def test_which_half_is_the_gate(gate, value):
    assert jk.swiglu(np.float32([1, 2]), gate=gate)[0] == pytest.approx(value, abs=1e-4)


@every_activation
@both_implementations
def test_extreme_values_and_those_at_the_limit(activation, implementation):
    gates = np.float32([-1e37, -1e30, -200, -88, -87, 1.5, 1.5, 87, 200, 1e30, np.nan, 1, np.inf])
    ups = np.float32([1, 1, 1, 1, 1, 1.5, -1.5, 1, 1, 1, 1, np.nan, 1])
    function = partial(function_of(activation), implementation=implementation)
    actual = jax.jit(with_gradients, static_argnums=0)(function, np.ones_like(ups), gates, ups)
    for a, e in zip(actual, expected(gates[:-3], ups[:-3], 1, activation), strict=True):
        np.testing.assert_allclose(a[:-3], e, rtol=2e-6, atol=1e-30)
    with np.errstate(invalid="ignore"):
        special = oracle.activate(f64(gates[-3:]), f64(ups[-3:]), activation)
    np.testing.assert_allclose(actual[0][-3:], special, rtol=2e-6)


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_derivatives_are_native_and_match_differences(name, rng):
    x, function = normal(rng, (3, 16)), function_of(name)
    check_grads(function, (x,), order=2, eps=1e-3, atol=2e-2, rtol=2e-2)
    gradient = jax.grad(lambda x: (function(x) ** 2).sum())
    assert kernels(compile_for(gradient, x)) == {name: 1, f"{name}_backward": 1}


def test_an_activation_is_checked_when_it_is_made():
    with pytest.raises(TypeError, match="SwiGLU: alpha must be a Python number"):
        jk.SwiGLU(alpha="1.702")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shards": 2},
            r"swiglu: x must have a last axis divisible by 2·shards = 4, got shape \(6,",
        ),
        ({"limit": -1}, "swiglu: limit must be at least 0"),
        ({"alpha": np.inf}, "alpha must be finite"),
        ({"up_offset": np.nan}, "up_offset must be finite"),
        ({"shards": 0}, "shards must be at least 1"),
        ({"gate": "left"}, "gate must be one of"),
        ({"up": np.ones(3, "float32")}, "up must have shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jk.swiglu(np.ones(6, "float32"), **options)
